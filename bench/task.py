"""Granite's Q4_K_M file learns a small task through `finetune` and `export`, and llama.cpp runs it.

The task is to tell from a noun's definition which of ten kinds of thing it is. Definitions and
kinds are those of WordNet 3.0, which Princeton University's lexicographers wrote (Copyright 2006
by Princeton University). Set WORDNET to the folder with data.noun, unless Debian's wordnet-base is
installed.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numbakern
from bench import llama
from numbakern.export.comparing import compare, exact_decoder, sample
from numbakern.finetuning.folder import RECORD
from numbakern.finetuning.rows import read_rows
from numbakern.models.adapter import open_adapter
from numbakern.models.checkpoint import GGUFFile
from numbakern.speedtest.timing import OURS, Result, Skip

KINDS = {5: "animal", 6: "artifact", 8: "body", 13: "food", 14: "group"}  # by lexicographer file
KINDS |= {15: "location", 18: "person", 20: "plant", 26: "state", 28: "time"}
SYSTEM = {"role": "system", "content": "Name the kind of thing."}
TRAINED, HELD_OUT, COMPARED = 240, 200, 50  # rows; the last are those that losses are taken on
FLAGS = ("--learning-rate", "5e-4")
TYPES = ("Q8_0", "Q5_1", "Q4_0")  # the first is the default
SUITE = "Granite Q4_K_M on WordNet's kinds"


def _rows():
    """As many of each kind, in turn, so that any stretch of them is balanced."""
    if not (path := Path(os.environ.get("WORDNET", "/usr/share/wordnet"), "data.noun")).is_file():
        raise Skip(f"{path} is missing")
    kinds = {}
    for line in path.read_text().splitlines():
        fields, _, gloss = line.partition(" | ")
        definition = gloss.partition(";")[0].strip()
        if 4 <= len(definition.split()) <= 10 and int(fields.split()[1]) in KINDS:
            kinds.setdefault(definition, KINDS[int(fields.split()[1])])
    draw, count = random.Random(0).sample, (TRAINED + HELD_OUT) // len(KINDS)
    columns = [draw([d for d in kinds if kinds[d] == kind], count) for kind in KINDS.values()]
    return [
        {"prompt": [SYSTEM, {"role": "user", "content": text}], "completion": kinds[text]}
        for texts in zip(*columns, strict=True)
        for text in texts
    ]


def _command(*arguments):
    subprocess.run([sys.executable, "-m", "numbakern", *map(str, arguments)], check=True)


def _score(logits_of, tokenizer, rows):
    """The percentage whose own kind is the likeliest of the ten, by its first token."""
    kinds = {tokenizer.encode(kind, False)[0]: kind for kind in KINDS.values()}
    assert len(kinds) == len(KINDS)
    answers = [kinds[max(kinds, key=logits_of(row["prompt"]).__getitem__)] for row in rows]
    return (
        100 * sum(a == row["completion"] for a, row in zip(answers, rows, strict=True)) / len(rows)
    )


def _ours(path, rows, adapter=None):
    model = numbakern.Engine(path, adapter=adapter).model

    def logits_of(messages):
        feed = numbakern.decoder.Feed(
            model.tokenizer.encode(model.tokenizer.render(messages), False),
            model.runner.new_cache(),
        )
        return model.runner.step([feed])[0]

    return _score(logits_of, model.tokenizer, rows)


def _theirs(path, rows, adapter=None):
    """With the template and the tokenizer that the file has."""
    model, tokenizer = llama.Llama(path, 256), GGUFFile(path).tokenizer()
    if adapter:
        model.adapt(adapter)

    def logits_of(messages):
        model.clear()
        return model.feed([model.tokenize(tokenizer.render(messages))])[0]

    return _score(logits_of, tokenizer, rows)


def _merged_types(source, adapter, files, data):
    model = GGUFFile(source)
    runs = {
        "unmerged": (model, open_adapter(str(adapter), model.config, {})),
        "no adapter": (model, None),
        **{f"merged in {kind}": (GGUFFile(path), None) for kind, path in files.items()},
    }
    examples = sample(model, read_rows(str(data)))
    scores = compare((exact_decoder(*run) for run in runs.values()), examples)
    for (name, (file, _)), score in zip(runs.items(), scores, strict=True):
        measures = score._asdict() | {"file, GB": file.path.stat().st_size / 1e9}
        for measure, value in measures.items():
            yield Result(f"{SUITE}, merged types", measure, COMPARED, name, value=value)


def learning(source=None):
    source, rows = Path(source or llama.granite("Q4_K_M")), _rows()
    held_out = rows[TRAINED:]
    with tempfile.TemporaryDirectory() as name:
        data, compared, adapter = (Path(name, part) for part in ("data", "compared", "adapter"))
        for path, own in ((data, rows[:TRAINED]), (compared, held_out[:COMPARED])):
            path.write_text("".join(json.dumps(row) + "\n" for row in own))
        _command("finetune", source, data, adapter, "--held-out-file", compared, *FLAGS)
        files, alone = {kind: Path(name, f"{kind}.gguf") for kind in TYPES}, Path(name, "a.gguf")
        for kind, path in files.items():
            _command("export", source, path, "--adapter", adapter, "--type", kind, "--no-compare")
        _command("export", source, alone, "--adapter", adapter, "--adapter-only")
        record = json.loads((adapter / RECORD).read_text())
        for when in ("before", "after"):
            yield Result(f"{SUITE}, loss", when, COMPARED, OURS, value=record[f"loss_{when}"])
        yield from _merged_types(source, adapter, files, compared)
        scores = (
            ("before", OURS, _ours, source, None),
            ("after", OURS, _ours, source, adapter),
            ("after", "llama.cpp, merged", _theirs, files[TYPES[0]], None),
            ("after", "llama.cpp, adapter file", _theirs, source, alone),
        )
        for when, who, scoring, path, own in scores:
            value = scoring(path, held_out, own)
            yield Result(f"{SUITE}, % right", when, HELD_OUT, who, value=value)


if __name__ == "__main__":  # with the path of a file, in place of the one that GGUF leads to
    for result in learning(*sys.argv[1:]):
        print(
            result.suite, result.contender, result.case, f"{result.value:.5g}", sep=": ", flush=True
        )
