"""Reading training data as people save it, and naming what is wrong with it."""

import json

import pytest
from datasets import Dataset

from numbakern.finetuning.forms import Chat, Text, read_form
from numbakern.finetuning.rows import read_rows

ROWS = [{"prompt": "Café\u2028?", "completion": "a\r\nb"}, {"text": "字"}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
ASKED, ANSWER = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "A heron."}


def rows_of(folder, text, name="data.jsonl"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_rows(str(folder / name))


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n") + "\r\n",
        "\n" + LINES.replace("\n", "\r\r  ") + "\n\n",
        json.dumps(ROWS),
        "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
        "".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
@pytest.mark.parametrize("name", ["data.jsonl", "DATA.JSON", "data"])
def test_each_way_to_save_rows_gives_the_same(text, name, tmp_path):
    assert [row.value for row in rows_of(tmp_path, text, name)] == ROWS


def test_a_row_is_named_by_its_line(tmp_path):
    places = [row.place for row in rows_of(tmp_path, "\r\n{}\r\n\r\n{}\r\n")]
    assert places == [f"{tmp_path}/data.jsonl, line {line}" for line in (2, 4)]
    assert rows_of(tmp_path, json.dumps(ROWS, indent=2))[1].place.endswith("line 6 (row 2)")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"text": "a"}\n{"text": "b"\n{"text": "c"}', "line 2 is not valid JSON"),
        ('{"text": "a"}\n\n{"text": "a", "text": "b"}', "line 3 .* has 'text' twice"),
        ('{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2 is not UTF-8; save"),
        (LINES.encode("utf-16"), "line 1 is not UTF-8; save"),
        ('[{"text": "a"},\n{"text": "b"}', "ends within its array, at line 2"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "goes on after its array"),
        ("prompt,completion\na,b", "line 1 is not valid JSON"),
        pytest.param("[" * 100_000, "line 1 .*not valid JSON", id="deep"),
        ("\ufeff\n", "has no rows"),
        ("[]", "has no rows"),
    ],
)
def test_a_bad_file_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rows_of(tmp_path, text)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError, match=r"cannot read Data\.JSONL: No such file"):
        read_rows("Data.JSONL")
    rows_of(tmp_path, LINES)
    with pytest.raises(ValueError, match="has no subsets or splits"):
        read_rows("data.jsonl", split="test")


def test_a_data_set_gives_the_rows_of_its_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "set").mkdir()
    columns = {"prompt": ["a", None], "completion": ["b", None], "text": [None, "c"]}
    Dataset.from_dict(columns).to_parquet(folder / "train.parquet")
    Dataset.from_dict(columns).select([1]).to_parquet(folder / "test.parquet")
    rows = read_rows(str(folder))
    assert [read_form(row.value, True) for row in rows] == [Text("a", "b"), Text("", "c")]
    assert [row.place for row in read_rows(str(folder), split="test")] == [f"{folder}, row 1"]
    with pytest.raises(ValueError, match="check the name, --subset and --split"):
        read_rows(str(folder), split="other")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWER], "id": 7, "prompt": "Who?"},
        {"Messages": [{"Role": "User", "Content": "Who?"}, ANSWER | {"tool_calls": None}]},
        {"messages": json.dumps([ASKED, ANSWER])},
        {"messages": [ASKED | {"content": [{"type": "text", "text": "Who?"}]}, ANSWER]},
        {"PROMPT": "Who?", "Completion": "A heron."},
        {"prompt": [ASKED], "completion": [ANSWER]},
    ],
)
def test_each_way_to_write_a_conversation_gives_the_same(row):
    assert read_form(row, is_raw=False) == Chat([ASKED, ANSWER], [1], [], {})


def test_answers_in_a_prompt_or_of_weight_0_are_not_learned():
    assert read_form({"prompt": [ASKED, ANSWER, ASKED], "completion": "B"}, True).answers == [3]
    assert read_form({"messages": [ASKED, ANSWER | {"weight": 0}, ASKED, ANSWER]}, True)[1] == [3]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("text", "it is not an object"),
        ({"question": "a", "answer": "b"}, "it has 'question', 'answer'; give it messages"),
        ({"completion": "b"}, "it has 'completion'; give"),
        ({"prompt": "a", "text": "b"}, "it has 'prompt', 'text'; give"),
        ({"prompt": "a", "completion": 4}, "completion is 4, which is not text"),
        ({"text": "a", "Text": "b"}, "in different letter case"),
        ({"text": " "}, "its text is empty"),
        ({"messages": [ASKED], "completion": "b"}, "both messages and a completion"),
        ({"messages": [ASKED]}, "no answer to learn"),
        ({"messages": [ANSWER]}, r"messages\[0\] is an answer to nothing"),
        ({"messages": [ASKED, {"role": "assistant"}]}, r"messages\[1\] has no content"),
        ({"messages": [ASKED, ANSWER | {"content": ""}]}, "is an empty answer"),
        ({"messages": [ASKED | {"role": "human"}, ANSWER]}, "the role 'human'; use system"),
        ({"messages": [ASKED | {"content": [{"type": "image"}]}, ANSWER]}, "must be a text"),
        ({"messages": [ASKED, ANSWER | {"weight": 0.5}]}, "the weight 0.5; use 0 or 1"),
    ],
)
def test_a_bad_row_is_refused(row, message):
    with pytest.raises(ValueError, match=message):
        read_form(row, is_raw=False)
