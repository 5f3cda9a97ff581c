"""Symbols stand for a rule's numbers, and write down what is done to them."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from ...codegen import Formula, Term

Oracle = Callable[["Symbol"], float]
_ONE_ELEMENT = "a rule sees one element at a time"
_BY_NAME: dict[str, Callable[..., Any]] = {}  # what stands in for numpy's and torch's functions


class Level(IntEnum):
    """The largest thing over which a value is the same."""

    GROUP = 0  # hyperparameters
    TENSOR = 1  # the step's number
    ELEMENT = 2


class Tape:
    """The terms of one rule. Equal terms are kept once."""

    def __init__(self, decide: "Oracle", peek: "Oracle") -> None:
        self.decide = decide  # gives a value to a symbol that Python must branch on
        self.peek = peek  # gives a hyperparameter's present value, on which nothing may depend
        self._known: dict[tuple[Term, Level], Symbol] = {}
        self.terms: list[Symbol] = []

    def add(self, term: Term, level: Level) -> "Symbol":
        """An input's level says which formula's argument it is."""
        if (term, level) not in self._known:
            self.terms.append(Symbol(self, term, len(self.terms), level))
            self._known[term, level] = self.terms[-1]
        return self._known[term, level]

    def symbol(self, value: Any) -> "Symbol":
        if isinstance(value, (np.ndarray, Tensor)) and not value.ndim:
            value = value.item()
        if isinstance(value, (Real, np.bool_)):
            return self.add(Term("constant", (), float(value).hex()), Level.GROUP)
        if not isinstance(value, Symbol):
            raise TypeError(
                f"a rule computes with real numbers, but this is a {type(value).__name__}; keep "
                "what differs between elements in `state`"
            )
        if value.tape is not self:
            raise TypeError("this value is left over from an earlier call; keep it in `state`")
        return value

    def formula(
        self,
        results: Sequence[Sequence["Symbol"]],
        replace: Callable[["Symbol"], Term] = lambda symbol: symbol.term,
    ) -> Formula:
        """The terms that `results` need, each as `replace` gives it."""
        terms: dict[int, Term] = {}
        waiting = [symbol.number for group in results for symbol in group]
        while waiting:
            if (number := waiting.pop()) not in terms:
                terms[number] = term = replace(self.terms[number])
                waiting += () if term.operation == "input" else term.operands
        places = {number: place for place, number in enumerate(sorted(terms))}

        def renumbered(term: Term) -> Term:
            if term.operation == "input":
                return term
            return term._replace(operands=tuple(places[i] for i in term.operands))

        return Formula(
            tuple(renumbered(terms[number]) for number in places),
            tuple(tuple(places[symbol.number] for symbol in group) for group in results),
        )


def applied(operation: str, *operands: Any) -> "Symbol":
    """At least one of `operands` is a symbol."""
    tape = next(x.tape for x in operands if isinstance(x, Symbol))
    symbols = list(map(tape.symbol, operands))
    term = Term(operation, tuple(x.number for x in symbols))
    return tape.add(term, max(x.level for x in symbols))


def stands_for(function: Callable[..., Any], *names: str) -> None:
    _BY_NAME.update(dict.fromkeys(names, function))


def called(library: str, name: str, arguments: Sequence[Any], keywords: Any = None) -> Any:
    if name not in _BY_NAME:
        raise TypeError(
            f"{library}.{name} is not in the rule language, where {_ONE_ELEMENT}; write it with "
            "the functions that docs/rules.md lists"
        )
    return _BY_NAME[name](*arguments, **keywords or {})


def _operator(name: str, is_reflected: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return called("operator", name, (other, self) if is_reflected else (self, other))

    return method


class Symbol:
    """A number in a rule: a weight, a gradient, a slot, a hyperparameter, or a result of those."""

    __slots__ = ("level", "number", "tape", "term")

    def __init__(self, tape: Tape, term: Term, number: int, level: Level) -> None:
        self.tape, self.number, self.level = tape, number, level
        self.term: Term = term

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __xor__ = __rxor__ = _operator("logical_xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))

    def __eq__(self, other: Any) -> Any:
        return False if other is None or isinstance(other, str) else applied("eq", self, other)

    def __ne__(self, other: Any) -> Any:
        return True if other is None or isinstance(other, str) else applied("ne", self, other)

    def __neg__(self) -> "Symbol":
        return applied("neg", self)

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return applied("abs", self)

    def __round__(self) -> "Symbol":
        return applied("round", self)

    def __invert__(self) -> "Symbol":
        return applied("eq", self, 0)

    def __bool__(self) -> bool:
        return bool(self.tape.decide(applied("ne", self, 0)))

    def __index__(self) -> int:
        if self.level is not Level.GROUP or (value := self.tape.decide(self)) != int(value):
            raise TypeError("a count or an index must be a whole hyperparameter or a constant")
        return int(value)

    def __float__(self) -> NoReturn:
        raise TypeError(
            "this call needs a plain float, but a rule's numbers are known only when it steps; "
            "use the functions of numbakern.lang or numpy, or call it from a plain function"
        )

    def __format__(self, specification: str) -> str:
        """A rule may quote a hyperparameter in an error of its own."""
        if self.level is Level.GROUP:
            return format(self.tape.peek(self), specification)
        return repr(self)

    def __getattr__(self, name: str) -> Any:
        if name in _BY_NAME:  # as a tensor's method
            return lambda *others, **keywords: _BY_NAME[name](self, *others, **keywords)
        raise AttributeError(
            f"a rule's numbers have no .{name}: {_ONE_ELEMENT}, and changes nothing in place"
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return called("numpy", name, operands, keywords)

    def __array_function__(self, function: Any, _: Any, operands: Any, keywords: Any) -> Any:
        return called("numpy", function.__name__, operands, keywords)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any, keywords: Any = None) -> Any:
        return called("torch", function.__name__, operands, keywords)
