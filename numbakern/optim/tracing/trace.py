"""Running a rule, `rule(p, g, state, h) -> p`, once on symbols.

A branch on hyperparameters is taken as they are now, and is noted, so that the trace is used only
while it would go the same way. Any other branch is followed both ways, and becomes a `where`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen import Formula, Term
from .on_tensors import evaluate
from .rebinding import for_symbols
from .symbols import Level, Symbol, Tape
from .words import where

Function = Callable[[Any, Any, Any, Any], Any]
Source = tuple[str, int | None]  # a key of a group, and a place in its value if that is a sequence
OPTIONAL = -1  # in place of a place: the key may be missing, or hold a bool
MAX_RUNS = 200  # of a rule, in following its branches

# The arguments of the formulas. The first two are those of `Update.constants`.
NUMBERS, PROGRESS = range(2)
CONSTANTS, PARAM, GRAD, SLOTS, ROW_MEAN = range(5)


@dataclass(frozen=True, eq=False)
class Update:
    """What a rule computes. Equal ones are one object, whichever function they came from."""

    slots: tuple[str, ...]  # their keys in the state
    constants: Formula  # (hyperparameters, (step, is_new)) -> what is the same over a tensor
    elements: Formula  # (constants, p, g, slots, the row's mean) -> p, slots
    summand: Formula | None  # (constants, p, g) -> what the rule takes each row's mean of


_shared = cache(Update)


class Trace(NamedTuple):
    update: Update
    sources: tuple[Source, ...]  # of the hyperparameters
    fixed: dict[str, Any]  # those that are not numbers, and the lengths of sequences
    branches: Formula  # (hyperparameters,) -> what was branched on
    outcomes: list[float]


class MissingHyperparameter(AttributeError):
    pass


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, Real) and not isinstance(value, bool)


def outline(value: Any) -> Any:
    """What a trace takes for granted about a hyperparameter."""
    if isinstance(value, (tuple, list)):
        return tuple(map(outline, value))
    return float if is_number(value) else value


def given(group: Mapping[str, Any], sources: tuple[Source, ...]) -> list[Any]:
    return [
        group[key] if place is None else group[key][place] if place >= 0 else group.get(key) or 0
        for key, place in sources
    ]


class _Undecided(BaseException):
    """Ends a run at a branch. A rule's own `except Exception` must not catch it."""


class Hyperparameters:
    """A rule's `h`: the values of a parameter group, as attributes."""

    def __init__(self, tracer: "_Tracer") -> None:
        self._tracer = tracer

    def __getattr__(self, name: str) -> Any:
        return self._tracer.hyperparameter(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_tracer":
            raise AttributeError(f"a rule cannot change h.{name}; use a variable, or `state`")
        super().__setattr__(name, value)


class State:
    """A rule's `state`. `step` counts from 1, and any other attribute is a slot, which starts at
    zero, has the parameter's shape, and is saved under its name.
    """

    def __init__(self, tracer: "_Tracer", written: dict[str, Symbol]) -> None:
        vars(self).update(_tracer=tracer, _written=written)

    def __getattr__(self, name: str) -> Any:
        if name == "step":
            return self._tracer.input(PROGRESS, 0, Level.TENSOR)
        return self._written[name] if name in self._written else self._tracer.slot(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._tracer.slot(name)
        self._written[name] = self._tracer.tape.symbol(value)


def optional(h: Hyperparameters, name: str) -> Symbol:
    """A number or a flag that is 0 in a group without it. One kernel serves all its values."""
    return h._tracer.number((name, OPTIONAL))


def is_new(state: State) -> Symbol:
    """Whether the slots have yet to see a gradient."""
    return state._tracer.input(PROGRESS, 1, Level.TENSOR)


def row_mean(state: State, x: Symbol) -> Symbol:
    """The mean of `x` over a row. It makes every slot one number for each row. `x` must be made of
    the weight and the gradient alone, and be zero where they are.
    """
    state._tracer.summand = x
    return state._tracer.input(ROW_MEAN, 0, Level.ELEMENT)


class _Tracer:
    def __init__(self, rule: Function, group: Mapping[str, Any], is_reserved: Any) -> None:
        self.rule, self.group, self.is_reserved = for_symbols(rule), group, is_reserved
        self.tape = Tape(self.decide, self.peek)
        self.sources: list[Source] = []
        self.fixed: dict[str, Any] = {}
        self.slots: list[str] = []
        self.summand: Symbol | None = None
        self.branches: dict[int, float] = {}  # on hyperparameters, by the number of the symbol
        self.assumed: dict[int, float] = {}  # the other branches, in this run
        self.runs = 0

    def input(self, argument: int, place: int, level: Level) -> Symbol:
        return self.tape.add(Term("input", (argument, place)), level)

    def number(self, source: Source) -> Symbol:
        if source not in self.sources:
            self.sources.append(source)
        return self.input(NUMBERS, self.sources.index(source), Level.GROUP)

    def hyperparameter(self, name: str) -> Any:
        if name not in self.group:
            raise MissingHyperparameter(
                f"the rule reads h.{name}, but the optimizer has no {name!r}; add it to the "
                "defaults that its constructor passes on",
                name=name,
            )
        value = self.group[name]
        if is_number(value):
            return self.number((name, None))
        self.fixed[name] = outline(value)
        if isinstance(value, (tuple, list)) and all(map(is_number, value)):
            return tuple(self.number((name, place)) for place in range(len(value)))
        if not (value is None or isinstance(value, (bool, str, torch.dtype))):
            raise TypeError(
                f"h.{name} is a {type(value).__name__}; a rule can read a number, a sequence of "
                "numbers, a bool, a string, a dtype or None"
            )
        return value

    def slot(self, name: str) -> Symbol:
        if self.is_reserved(name):
            raise AttributeError(f"state.{name} cannot be a slot; choose another name")
        if name not in self.slots:
            self.slots.append(name)
        return self.input(SLOTS, self.slots.index(name), Level.ELEMENT)

    def peek(self, symbol: Symbol) -> float:
        numbers = given(self.group, tuple(self.sources))
        return float(evaluate(self.tape.formula([[symbol]]), [numbers])[0][0])

    def decide(self, symbol: Symbol) -> float:
        if symbol.level is Level.GROUP:
            return self.branches.setdefault(symbol.number, self.peek(symbol))
        if symbol.number in self.assumed:
            return self.assumed[symbol.number]
        if self.runs > MAX_RUNS:
            raise TypeError(
                "this rule branches too often on its elements or its step; use `where`, and give "
                "a loop a fixed count"
            )
        raise _Undecided(symbol)

    def follow(self, assumed: dict[int, float]) -> tuple[Symbol, dict[str, Symbol]]:
        """The new weight, and the slots that were written."""
        self.assumed, self.runs, written = assumed, self.runs + 1, dict[str, Symbol]()
        p, g = (self.input(argument, 0, Level.ELEMENT) for argument in (PARAM, GRAD))
        try:
            result = self.rule(p, g, State(self, written), Hyperparameters(self))
        except _Undecided as undecided:
            (test,) = undecided.args
        else:
            if not isinstance(result, (Symbol, Real)):
                raise TypeError(f"{self.place()} must return the new weight, but gave {result!r}")
            return self.tape.symbol(result), written
        (p, slots), (other_p, others) = (self.follow(assumed | {test.number: x}) for x in (1, 0))

        def merged(a: Symbol, b: Symbol) -> Symbol:
            return a if a is b else where(test, a, b)

        return merged(p, other_p), {
            name: merged(slots.get(name, self.slot(name)), others.get(name, self.slot(name)))
            for name in slots | others
        }

    def place(self) -> str:
        if (code := getattr(self.rule, "__code__", None)) is None:
            return repr(self.rule)
        return f'{code.co_qualname} (File "{code.co_filename}", line {code.co_firstlineno})'

    def update(self) -> Update:
        p, written = self.follow({})
        for name in self.slots:
            if name not in written:
                raise TypeError(f"{self.place()} reads state.{name}, but never assigns to it")
        constants: list[int] = []

        def hoisted(symbol: Symbol) -> Term:
            """What is the same over a tensor is worked out once, in float64."""
            if symbol.level is Level.ELEMENT or symbol.term.operation == "constant":
                return symbol.term
            if symbol.number not in constants:
                constants.append(symbol.number)
            return Term("input", (CONSTANTS, constants.index(symbol.number)))

        zero = [self.tape.symbol(0.0)]  # a group cannot be empty
        elements = self.tape.formula([[p], [written[name] for name in self.slots] or zero], hoisted)
        summand = None if self.summand is None else self.tape.formula([[self.summand]], hoisted)
        shared = self.tape.formula([[self.tape.terms[number] for number in constants] or zero])
        return _shared(tuple(self.slots), shared, elements, summand)


def trace(rule: Function, group: Mapping[str, Any], is_reserved: Callable[[str], bool]) -> Trace:
    tracer = _Tracer(rule, group, is_reserved)
    update = tracer.update()
    branches = tracer.tape.formula([[tracer.tape.terms[number] for number in tracer.branches]])
    return Trace(update, tuple(tracer.sources), tracer.fixed, branches, [*tracer.branches.values()])
