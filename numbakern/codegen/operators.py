"""Python's operators on vectors. Scalars spread over lanes, and `>>` shifts in zeros.

Floats follow IEEE 754 with no fast-math, so a result does not depend on how LLVM arranged a loop.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from ._compat.lowering import stand_ins
from ._compat.names import cgutils
from .datatypes import Definition, VectorOf, each, like, spread

_ARITHMETIC = {  # operator: the instruction for floats, and for integers
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", "sdiv"),
    "and": ("and_", "and_"),
    "or": ("or_", "or_"),
    "xor": ("xor", "xor"),
    "lshift": ("shl", "shl"),
    "rshift": ("lshr", "lshr"),
}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def _define(name: str, emit: Callable[..., Any], element: types.Type | None = None) -> None:
    function = getattr(operator, f"__{name}__")

    def typer(a: types.Type, b: types.Type) -> VectorOf | None:
        vectors = [operand for operand in (a, b) if isinstance(operand, VectorOf)]
        if not vectors:
            return None
        return like(vectors[0], a, b).of(element or vectors[0].element)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        vector = next(operand for operand in signature.args if isinstance(operand, VectorOf))
        is_float = isinstance(vector.element, types.Float)

        def cell(builder: ir.IRBuilder, *pair: Any) -> Any:
            return emit(builder, is_float, *(spread(builder, x, vector.cell) for x in pair))

        _, codegen = each(signature.return_type, signature.args, cell)
        return codegen(context, builder, signature, values)

    type_callable(function)(lambda _: typer)
    for operands in ((VectorOf, VectorOf), (VectorOf, types.Number), (types.Number, VectorOf)):
        lower_builtin(function, *operands)(lower)


def _arithmetic(for_floats: str, for_integers: str) -> Callable[..., Any]:
    def emit(builder: ir.IRBuilder, is_float: bool, a: Any, b: Any) -> Any:
        return getattr(builder, for_floats if is_float else for_integers)(a, b)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: ir.IRBuilder, is_float: bool, a: Any, b: Any) -> Any:
        if not is_float:
            return builder.icmp_signed(symbol, a, b)
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)

    return emit


def _extreme(beats: Callable[[Any, Any], Any]) -> Any:
    """Python's `min` or `max` of scalars. Numba's are compiled anew for each mix of types."""

    def choose(typing: Any, *given: Any) -> Definition:
        kinds = types.StarArgTuple.from_types(list(map(types.unliteral, given)))
        kind = typing.unify_types(*kinds)

        def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, args[0]), kinds, strict=True)
            best, *others = (context.cast(builder, value, own, kind) for value, own in pairs)
            compare = context.get_function(beats, types.boolean(kind, kind))
            for other in others:
                best = builder.select(compare(builder, (other, best)), other, best)
            return best

        return kind(kinds), codegen

    return intrinsic(choose)


stand_ins.update({min: _extreme(operator.lt), max: _extreme(operator.gt)})
for _name, _instructions in _ARITHMETIC.items():
    _define(_name, _arithmetic(*_instructions))
    _define(f"i{_name}", _arithmetic(*_instructions))
for _name, _symbol in COMPARISONS.items():
    _define(_name, _comparison(_symbol), types.boolean)
