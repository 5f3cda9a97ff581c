"""Which cases are measured. bench/ adds its outside peers to the same races."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from . import layers, optimizers
from .timing import Result, race, with_numba

Race = Callable[[], list[Result]]
BY_SIZE, BY_TENSORS = "AdamW by parameters", "AdamW by tensors"


def count(number: int) -> str:
    unit, name = next(
        pair for pair in ((1 << 20, "M"), (1 << 10, "K"), (1, "")) if number >= pair[0]
    )
    return f"{number / unit:.3g}{name}"


def optimizer_race(
    suite: str,
    tensors: int,
    size: int,
    seconds: float,
    dtype: torch.dtype = torch.float32,
    entrants: Any = optimizers.entrants,
    arrange: Any = dict,
) -> Race:
    def run() -> list[Result]:
        _workload.cache_clear()
        case = f"{tensors} x {count(size)} {str(dtype).removeprefix('torch.')}"
        found = arrange(entrants(optimizers.parameters([size] * tensors, dtype)))
        return race(suite, case, tensors if suite == BY_TENSORS else tensors * size, found, seconds)

    return run


@lru_cache(maxsize=1)
def _workload(name: str) -> layers.Workload:
    if name in layers.SHAPES:
        return layers.MoEWorkload(layers.SHAPES[name])
    return layers.LinearWorkload(*map(int, name.split(" x ")))


def layer_races(
    name: str,
    token_counts: Sequence[int],
    seconds: float,
    builders: Mapping[str, Any] | None = None,
    arrange: Any = dict,
) -> list[Race]:
    """`name` is one of `layers.SHAPES`, or a linear layer's "rows x channels"."""
    kind, usual = (
        ("MoE", layers.MOE_BUILDERS)
        if name in layers.SHAPES
        else ("Linear", layers.LINEAR_BUILDERS)
    )

    def run(tokens: int) -> list[Result]:
        with torch.no_grad():
            workload = _workload(name)
            entrants = arrange(workload.entrants(builders or usual, tokens))
            results = race(
                f"{kind} {name}", f"{tokens} token{'s' * (tokens > 1)}", tokens, entrants, seconds
            )
        workload.note_times(results)
        return results

    return [partial(run, tokens) for tokens in token_counts]


def demo() -> list[Race]:
    """Both kernels, on both backends."""
    return [
        optimizer_race(BY_TENSORS, 200, 1 << 16, 0.5, arrange=with_numba),
        optimizer_race(BY_TENSORS, 1000, 1 << 10, 0.5, arrange=with_numba),
        optimizer_race(BY_SIZE, 1, 1 << 26, 0.5, torch.bfloat16, arrange=with_numba),
        *layer_races("Granite", (1, 512), 0.5, arrange=with_numba),
        *layer_races("Mixtral", (1,), 0.5, arrange=with_numba),
    ]


def tour() -> list[Race]:
    return [
        *(optimizer_race(BY_SIZE, 1, 1 << power, 0.5) for power in (10, 14, 17, 20, 23, 26)),
        *(optimizer_race(BY_TENSORS, tensors, 1 << 14, 0.5) for tensors in (1, 10, 100, 1000)),
        *layer_races("Granite", (1, 4, 16, 64, 512), 0.5),
        *layer_races("Qwen3", (1, 4, 16, 64), 0.5),
        *layer_races("Mixtral", (1, 4), 0.5),
    ]
