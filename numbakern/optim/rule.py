"""An optimizer's update rule, and which trace of it holds for a parameter group."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from . import options
from .options import Group
from .state.keys import is_reserved
from .tracing.on_tensors import evaluate
from .tracing.trace import Function, Trace, Update, given, outline, trace

_ABSENT = object()


class _Choice:
    """A trace, which is quick to check against a group whose values have hardly changed."""

    def __init__(self, traced: Trace) -> None:
        self.trace, self.update = traced, traced.update
        inputs = [term for term in traced.branches.terms if term.operation == "input"]
        self._deciding = [term.operands[1] for term in inputs]
        self._last_decided: list[float] | None = None
        self._last_seen = dict.fromkeys(traced.fixed, _ABSENT)

    def numbers(self, group: Group, convert: Callable[[Any], Any]) -> list[Any] | None:
        """The hyperparameters, or None if the rule would go another way with them."""
        for key, last in self._last_seen.items():
            if (value := group.get(key, options.DEFAULTS.get(key, ...))) is not last:
                if outline(value) != self.trace.fixed[key]:
                    return None
                self._last_seen[key] = _ABSENT if isinstance(value, list) else value
        try:
            numbers = list(map(convert, given(group, self.trace.sources)))
        except (KeyError, TypeError, ValueError):
            return None
        if (now := [float(numbers[i]) for i in self._deciding]) != self._last_decided:
            (outcomes,) = evaluate(self.trace.branches, [numbers])
            if list(map(float, outcomes)) != self.trace.outcomes:
                return None
            self._last_decided = now
        return numbers


def _unconverted(value: Any) -> Any:
    """A tensor stays one: autograd may follow it, and reading it would wait for its device."""
    return value if isinstance(value, Tensor) and value.numel() == 1 else float(value)


@dataclass(eq=False)
class Rule:
    """Each optimizer has its own, and so sees the functions' globals as they were in its time."""

    name: str
    dense: Function
    sparse: Function | None = None  # for the rows that a sparse gradient names
    counts_steps: bool = True
    start_key: str = ""  # the argument that slots start at, if not at zero
    moves_idle_rows: bool = False  # whether slots, if it has any, make a sparse step a dense one
    _choices: tuple[list[_Choice], ...] = field(default_factory=lambda: ([], []), repr=False)

    def read(
        self, group: Group, is_sparse: bool = False, convert: Callable[[Any], Any] = float
    ) -> tuple[Update, list[Any]]:
        """What the rule does for this group, and the hyperparameters that it takes."""
        for choice in self._choices[is_sparse]:
            if (numbers := choice.numbers(group, convert)) is not None:
                return choice.update, numbers
        function = self.sparse if is_sparse and self.sparse else self.dense
        traced = trace(function, options.DEFAULTS | group, is_reserved)
        if is_sparse and set(traced.update.slots) != set(slots := self.update(group).slots):
            raise TypeError(
                f"{self.name}'s sparse_rule has the slots {traced.update.slots}, but its rule has "
                f"{slots}; give both the same, since they share a state"
            )
        numbers = list(map(convert, given(group, traced.sources)))
        self._choices[is_sparse].append(_Choice(traced))
        return traced.update, numbers

    def read_for_torch(self, group: Group, is_sparse: bool) -> tuple[Update, list[Any]]:
        return self.read(group, is_sparse, _unconverted)

    def update(self, group: Group, is_sparse: bool = False) -> Update:
        return self.read_for_torch(group, is_sparse)[0]

    def start(self, defaults: Mapping[str, Any]) -> float:
        return defaults.get(self.start_key, 0)
