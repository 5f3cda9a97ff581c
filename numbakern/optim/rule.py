"""What an optimizer must say for itself. Everything else is shared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Group = dict[str, Any]
MAX_MOMENTS = 3
SMALLEST_NORMAL = 2.0**-126  # of float32 and bfloat16


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule. `prepare` and `update` are `inline` functions, and run in the kernel."""

    name: str
    # A named tuple of floats. Its `weight_decay` is added to the gradient before `update`, and
    # moments below its `negligible` are stored as zero, since denormals are slow to compute with.
    hyperparameters: type = field(repr=False)
    read: Callable[[Group], tuple[float, ...]] = field(repr=False)  # those of a parameter group
    moments: Callable[[Group], tuple[str, ...]] = field(repr=False)  # their keys in the state
    # (hyperparameters, step, whether the moments are new) -> what is constant over one tensor
    prepare: Callable[..., Any] = field(repr=False)
    # (parameter, gradient, MAX_MOMENTS moments, hyperparameters, constants) -> parameter, moments
    update: Callable[..., Any] = field(repr=False)
    start_key: str = ""  # the argument that moments start at, if not at zero
    counts_steps: bool = True
    takes_sparse: bool = True
