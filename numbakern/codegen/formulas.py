"""Formulas: straight-line arithmetic that is given as data, and not as a function for Numba.

Every value is a float, and a comparison gives 0 or 1. Scalars are float64, and are rounded to the
vectors' type where they meet one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from ._compat.names import cgutils
from .datatypes import I32, Definition, PointerTo, VectorOf, call, spread, suffix
from .operators import COMPARISONS
from .vectors import emit_extreme, emit_multiply_add, emit_without_denormals, operation


class Term(NamedTuple):
    operation: str  # "input", "constant", or torch's name for the function
    operands: tuple[int, ...]  # earlier terms. For an input: which argument, and where in it.
    constant: str = ""  # as `float.hex` has it, so that -0 is not 0 and NaN equals itself


class Formula(NamedTuple):
    terms: tuple[Term, ...]
    results: tuple[tuple[int, ...], ...]  # each is a group of terms


_DOUBLE = ir.DoubleType()
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTRINSICS = {"abs": "fabs", "round": "rint"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")
}


def _filled(like: Any, number: float) -> ir.Constant:
    lanes = getattr(like.type, "count", None)
    return ir.Constant(like.type, [number] * lanes if lanes else number)


def _is_true(builder: ir.IRBuilder, x: Any) -> Any:
    return builder.fcmp_unordered("!=", x, _filled(x, 0.0))


def _from_the_c_library(builder: ir.IRBuilder, name: str, values: list[Any]) -> Any:
    """It has no vector forms, so this goes lane by lane."""
    result = values[0]
    element = result.type.element
    for lane in map(I32, range(result.type.count)):
        arguments = [builder.extract_element(x, lane) for x in values]
        number = call(builder, name if element == _DOUBLE else f"{name}f", element, *arguments)
        result = builder.insert_element(result, number, lane)
    return result


def _apply(builder: ir.IRBuilder, name: str, operands: list[Any], vector: ir.VectorType) -> Any:
    values = [spread(builder, x, vector) for x in operands]
    first = values[0]
    if name in _INSTRUCTIONS:
        return getattr(builder, _INSTRUCTIONS[name])(*values)
    if name in _INTRINSICS:
        return call(builder, f"llvm.{_INTRINSICS[name]}.{suffix(vector)}", vector, *values)
    if name in COMPARISONS:
        compare = builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered
        return builder.uitofp(compare(COMPARISONS[name], *values), vector)
    if name in ("maximum", "minimum"):
        return emit_extreme(builder, ">" if name == "maximum" else "<", *values)
    if name == "multiply_add":
        return emit_multiply_add(builder, *values)
    # A scalar condition stays one, so that LLVM can take it out of the loop.
    if name == "where":
        return builder.select(_is_true(builder, operands[0]), *values[1:])
    if name == "without_denormals":
        return emit_without_denormals(builder, first, _is_true(builder, operands[1]))
    return _from_the_c_library(builder, name, values)


def _input(context: Any, builder: ir.IRBuilder, kind: Any, argument: Any, place: int) -> Any:
    if isinstance(kind, PointerTo):
        doubles = builder.bitcast(builder.extract_value(argument, 0), _DOUBLE.as_pointer())
        return builder.load(builder.gep(doubles, [I32(place)]))
    value = builder.extract_value(argument, place)
    if isinstance(kind, VectorOf):
        return value
    return context.cast(builder, value, kind[place], types.float64)


def evaluator(formula: Formula) -> Callable[..., Any]:
    """An operation on one tuple of arguments: pointers to float64, tuples of numbers, or columns
    of vectors. It returns a column for each group of results, or without vectors, a tuple.
    """

    @operation
    def evaluate(_: Any, arguments: types.BaseTuple) -> Definition:
        vector = next((kind for kind in arguments if isinstance(kind, VectorOf)), None)
        cell = vector.cell if vector else ir.VectorType(_DOUBLE, 1)
        groups = [
            VectorOf(vector.element, vector.lanes, (len(group), 1))
            if vector
            else types.UniTuple(types.float64, len(group))
            for group in formula.results
        ]
        result = types.BaseTuple.from_types(groups)

        def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
            given, values = cgutils.unpack_tuple(builder, args[0]), list[Any]()
            for name, operands, constant in formula.terms:
                if name == "input":
                    which, place = operands
                    values.append(_input(context, builder, arguments[which], given[which], place))
                elif name == "constant":
                    values.append(_DOUBLE(float.fromhex(constant)))
                else:
                    values.append(_apply(builder, name, [values[i] for i in operands], cell))

            def finished(term: int) -> Any:
                lanes = spread(builder, values[term], cell)
                return lanes if vector else builder.extract_element(lanes, I32(0))

            packed = [
                cgutils.pack_array(builder, list(map(finished, group)), cell if vector else _DOUBLE)
                for group in formula.results
            ]
            return context.make_tuple(builder, result, packed)

        return result(arguments), codegen

    return evaluate
