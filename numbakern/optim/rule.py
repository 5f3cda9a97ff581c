"""What an optimizer must say for itself. Everything else is shared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..codegen import Vector, inline, multiply_add, without_denormals

Updated = tuple[Vector, Vector, Vector, Vector]  # the parameter, and MAX_MOMENTS moments
Group = dict[str, Any]
MAX_MOMENTS = 3


class Progress(NamedTuple):
    """Where one tensor stands."""

    step: float  # this one's number, from 1
    is_new: bool  # whether its moments have yet to see a gradient
    moments: int  # how many it has. This is known when compiling, so a test of it is free.


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule. `prepare` and `update` are `inline` functions, and run in the kernel."""

    name: str
    # A named tuple of floats, ints and bools. Its `weight_decay` is added to the gradient before
    # `update`, and if its `flush` is set, denormal moments, which are slow, are stored as zero.
    hyperparameters: type = field(repr=False)
    read: Callable[[Group], tuple[Any, ...]] = field(repr=False)  # those of a parameter group
    moments: Callable[[Group], tuple[str, ...]] = field(repr=False)  # their keys in the state
    # (hyperparameters, Progress) -> what is constant over one tensor
    prepare: Callable[..., Any] = field(repr=False)
    # (parameter, gradient, MAX_MOMENTS moments, hyperparameters, constants) -> parameter, moments
    update: Callable[..., Any] = field(repr=False)
    start_key: str = ""  # the argument that moments start at, if not at zero
    counts_steps: bool = True
    takes_sparse: bool = True


@inline
def decayed(g: Vector, p: Vector, h: Any) -> Vector:
    """The gradient that a rule sees. With no decay, an infinite parameter must not make it NaN."""
    return multiply_add(p, h.weight_decay, g) if h.weight_decay != 0 else g


@inline
def flushed(moment: Vector, h: Any) -> Vector:
    """The moment that is stored."""
    return without_denormals(moment, bool(h.flush))
