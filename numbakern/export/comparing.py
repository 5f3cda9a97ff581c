"""How far a written file is from the model that it was made of, on some text."""

from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..decoder import Decoder
from ..finetuning.examples import IGNORED, Encoder, Example, encode_rows
from ..finetuning.rows import Row
from ..models import families
from ..models.adapter import Terms
from ..models.checkpoint import Folder, GGUFFile
from ..models.options import Loaded, Options
from .tokenizer import ends_of

# The first has its logits kept, 0.5 GB at the largest vocabulary. The second includes prompts.
MAX_SCORED, MAX_TOKENS = 512, 4096


class Score(NamedTuple):
    loss: float
    divergence: float  # KL from the first model, in nats for each token


def _encoded(rows: list[Row], encoder: Encoder) -> Iterator[Example]:
    for row in rows:
        yield from encode_rows([row], encoder, limit=2**31)[0]


def sample(checkpoint: GGUFFile | Folder, rows: list[Row] | None) -> list[Example]:
    """The first answers of `rows`, or else some of the manual that comes with Python."""
    rows = rows or [Row("Python's manual", {"text": "\n".join(topics.values())[: 8 * MAX_SCORED]})]
    ends = ends_of(checkpoint.generation)
    context = families.family_of(checkpoint.config)[1].max_position_embeddings
    examples: list[Example] = []
    scored, tokens = MAX_SCORED, MAX_TOKENS
    for ids, labels in _encoded(rows, Encoder(checkpoint.tokenizer(), ends)):
        first = next(place for place, label in enumerate(labels) if label != IGNORED)
        if (stop := min(len(ids), first + scored, tokens, context)) <= first:
            break
        examples.append(Example(ids[:stop], labels[:stop]))
        scored, tokens = scored - (stop - first), tokens - stop
    if not examples:
        limit = min(MAX_TOKENS, context)
        raise ValueError(f"{rows[0].place} has no answer within {limit} tokens; start with another")
    return examples


def exact_decoder(checkpoint: GGUFFile | Folder, adapter: Terms | None = None) -> Decoder:
    """It rounds no weight, and activations to 16 bits, so that only the files differ."""
    kept = ("*",) if checkpoint.is_float else ()
    tensors = Loaded(checkpoint, Options(torch.float32, torch.int16, True, kept), adapter)
    return Decoder(families.describe(checkpoint.config, tensors, torch.float32))


def _logs(decoder: Decoder, example: Example) -> Tensor:
    is_scored = torch.tensor(example.labels[1:]) != IGNORED
    first = int(is_scored.nonzero()[0])
    logits = decoder(torch.tensor([example.ids[:-1]]), keep=len(is_scored) - first)[0]
    return logits[is_scored[first:]].log_softmax(-1)


def targets(examples: list[Example]) -> Tensor:
    return torch.tensor([label for e in examples for label in e.labels if label != IGNORED])


def compare(decoders: Iterable[Decoder], examples: list[Example]) -> list[Score]:
    """One after the other, since two large files may not fit in memory together."""
    scores, first = [], None
    for decoder in decoders:
        logs = torch.cat([_logs(decoder, example) for example in examples])
        first = logs if first is None else first
        divergence = functional.kl_div(logs, first, reduction="batchmean", log_target=True)
        loss = functional.nll_loss(logs, targets(examples))
        scores.append(Score(float(loss), max(float(divergence), 0.0)))
    return scores
