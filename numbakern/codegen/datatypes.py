"""Vectors and pointers as Numba types.

Both have a shape, (1, 1) unless they are a tile. Every operation is written for one vector and
broadcasts over tiles as numpy would: a column of 4 vectors times a row of 6 is 4 x 6 registers.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from ._compat.names import cgutils
from .target import LANES

Shape = tuple[int, int]
Definition = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: signature and emitter


class _BFloat16(ir.Type):
    """llvmlite has no class for it. Only what instructions take and give has this type."""

    def _to_string(self) -> str:
        return "bfloat"


I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, BF16 = ir.FloatType(), _BFloat16()
ADDRESS = I8.as_pointer()


def element_ir(element: types.Type) -> ir.Type:
    if isinstance(element, types.Float):
        return F32 if element.bitwidth == 32 else ir.DoubleType()
    return ir.IntType(1 if element == types.boolean else element.bitwidth)


class Tiled(types.Type):
    """A grid of values that live in registers."""

    shape: Shape
    cell: ir.Type


class VectorOf(Tiled):
    """`lanes` numbers that are computed on together."""

    def __init__(self, element: types.Type, lanes: int, shape: Shape = (1, 1)) -> None:
        self.element, self.lanes, self.shape = element, lanes, shape
        self.cell = ir.VectorType(element_ir(element), lanes)
        super().__init__(f"vector({element} x {lanes}, {shape})")

    def of(self, element: types.Type) -> "VectorOf":
        return VectorOf(element, self.lanes, self.shape)


class PointerTo(Tiled):
    """The address of numbers in some format, or of records. Nothing checks its bounds."""

    def __init__(self, to: types.Type, shape: Shape = (1, 1)) -> None:
        self.to, self.shape = to, shape
        self.cell = (
            ir.LiteralStructType([ADDRESS, I64]) if to.name == "format(dynamic)" else ADDRESS
        )
        super().__init__(f"pointer({to}, {shape})")

    @property
    def key(self) -> Any:
        return self.to, self.shape  # not the name, which two record classes may share


@register_model(VectorOf)
@register_model(PointerTo)
class _TiledModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tiled: Tiled) -> None:
        super().__init__(manager, tiled, ir.ArrayType(tiled.cell, tiled.shape[0] * tiled.shape[1]))


def joint_shape(*operands: types.Type) -> Shape:
    shapes = [operand.shape for operand in operands if isinstance(operand, Tiled)] or [(1, 1)]
    return max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)


def like(vector: VectorOf, *operands: types.Type) -> VectorOf:
    """`vector`, grown to the shape that it broadcasts to with `operands`."""
    return VectorOf(vector.element, vector.lanes, joint_shape(vector, *operands))


def each(
    result: types.Type, operands: Sequence[types.Type], emit: Callable[..., Any]
) -> Definition:
    """Define an operation by `emit(builder, *values)` for one cell of the result."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        def cell(operand: types.Type, value: Any, row: int, column: int) -> Any:
            if not isinstance(operand, Tiled):
                return value
            rows, columns = operand.shape
            return builder.extract_value(value, column % columns * rows + row % rows)

        rows, columns = joint_shape(result, *operands)
        cells = [
            emit(
                builder, *(cell(*pair, row, column) for pair in zip(operands, values, strict=True))
            )
            for column, row in product(range(columns), range(rows))
        ]
        if isinstance(result, Tiled):
            return cgutils.pack_array(builder, cells)
        return context.get_dummy_value() if result == types.void else cells[0]

    return result(*operands), codegen


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Any) -> Any:
    """Call the LLVM intrinsic `name`, declaring it if need be."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def opaque(builder: ir.IRBuilder, value: Any) -> Any:
    """The same register, but LLVM cannot see how it came about, and so leaves that as written.

    It costs no instruction. Vectors are only hidden on AVX2 and AVX-512.
    """
    if (is_vector := isinstance(value.type, ir.VectorType)) and LANES == 4:
        return value
    kind, constraint = ir.FunctionType(value.type, [value.type]), "=v,0" if is_vector else "=r,0"
    same = builder.asm(kind, "", constraint, [value], side_effect=False)
    for attribute in ("readnone", "nounwind"):
        same.attributes.add(attribute)
    return same


def suffix(vector: ir.VectorType) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def retyped(value: Any, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, value.type.count)


def constant(value: Any, number: float) -> ir.Constant:
    """A vector of the same type as `value`, with `number` in every lane."""
    return ir.Constant(value.type, [number] * value.type.count)


def shuffle(builder: ir.IRBuilder, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def pieces(builder: ir.IRBuilder, value: Any, count: int) -> list[Any]:
    """A vector, cut into `count` equal ones."""
    size = value.type.count // count
    starts = range(0, count * size, size)
    return [shuffle(builder, value, value, range(at, at + size)) for at in starts]


def joined(builder: ir.IRBuilder, vectors: Sequence[Any]) -> Any:
    """Equal vectors end to end, with the last repeated to make their number a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]


def resize(builder: ir.IRBuilder, value: Any, wanted: ir.Type) -> Any:
    """Convert a signed integer or a float, or a vector of them, to another size or to a float."""
    have, want = (getattr(kind, "element", kind) for kind in (value.type, wanted))
    if have == want:
        return value
    if not isinstance(have, ir.IntType):
        return (builder.fptrunc if want == F32 else builder.fpext)(value, wanted)
    if not isinstance(want, ir.IntType):
        return builder.sitofp(value, wanted)
    return (builder.trunc if want.width < have.width else builder.sext)(value, wanted)


def spread(builder: ir.IRBuilder, value: Any, vector: ir.VectorType) -> Any:
    """A vector as it is, or a scalar in every lane. A Python float never widens the maths."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(vector(None), resize(builder, value, vector.element), I32(0))
    return shuffle(builder, first, first, [0] * vector.count)
