"""Making pointers, moving them, and forming tiles of them."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, lower_cast, type_callable

from .datatypes import ADDRESS, I8, I64, Definition, Pointer, Shape, each, resize
from .formats import ABSENT, TAG_BITS, TAGGED, TAGS, Format
from .records import record_size, record_type
from .vectors import literal, operation


def _pointee(argument: types.Type) -> types.Type:
    """The type that a kernel means when it names a format or a record class."""
    if isinstance(argument, types.NamedTupleClass):
        return record_type(argument.instance_class)
    return argument.instance_type


def _size(pointee: types.Type) -> int:
    return pointee.size if isinstance(pointee, Format) else record_size(pointee)


def split_tag(builder: ir.IRBuilder, tagged: Any) -> tuple[Any, Any]:
    """The address and the tag of a TAGGED pointer."""
    word = builder.ptrtoint(tagged, I64)
    address = builder.inttoptr(builder.lshr(word, I64(TAG_BITS)), ADDRESS)
    return address, builder.and_(word, I64((1 << TAG_BITS) - 1))


def advance(builder: ir.IRBuilder, address: Any, pointee: types.Type, count: Any) -> Any:
    size = I64(_size(pointee))
    if pointee == TAGGED:
        # Each byte of this word is the size of one tag's format, already above the tag bits.
        sizes = sum(format.size << TAG_BITS + 8 * tag for tag, format in enumerate(TAGS))
        place = builder.mul(split_tag(builder, address)[1], I64(8))
        size = builder.and_(builder.lshr(I64(sizes), place), I64(0xFF))
    return builder.gep(address, [builder.mul(resize(builder, count, I64), size)])


@operation
def pointer(_: Any, address: Any, to: Any) -> Definition:
    """An integer address, or another plain pointer, as a pointer to a format or a record class."""

    def emit(builder: ir.IRBuilder, value: Any, _: Any) -> Any:
        return value if isinstance(address, Pointer) else builder.inttoptr(value, ADDRESS)

    result = Pointer(_pointee(to), getattr(address, "shape", (1, 1)))
    return each(result, (address, to), emit)


@operation
def address_of(_: Any, plain: Any) -> Definition:
    return each(types.int64, (plain,), lambda builder, x: builder.ptrtoint(x, I64))


@operation
def untagged(_: Any, tagged: Any, format: Any) -> Definition:
    """A TAGGED pointer whose format the kernel knows after all."""
    return each(Pointer(_pointee(format)), (tagged, format), lambda b, x, _: split_tag(b, x)[0])


@operation
def exists(_: Any, address: Any) -> Definition:
    """Whether a pointer is other than null."""
    return each(types.boolean, (address,), cgutils.is_not_null)


@operation
def stack(_: Any, format: Any, count: Any) -> Definition:
    """Room for a compile-time `count` of numbers, uninitialised, until the kernel returns."""

    def emit(builder: ir.IRBuilder, *_: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(I8, literal(count) * format.instance_type.size))
        room.align = 64
        return builder.bitcast(room, ADDRESS)

    return each(Pointer(_pointee(format)), (format, count), emit)


def _fan_out(
    start: Pointer, offsets: types.Type, last: types.Type, count: Any, shape: Shape
) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        cells = []
        for index in range(literal(count)):
            clamped = builder.select(
                builder.icmp_signed("<", args[2], I64(index)), args[2], I64(index)
            )
            if isinstance(offsets, Pointer):
                table = builder.bitcast(builder.extract_value(args[1], 0), I64.as_pointer())
                offset = builder.load(builder.gep(table, [clamped]))
            else:
                offset = builder.mul(clamped, args[1])
            cells.append(advance(builder, builder.extract_value(args[0], 0), start.to, offset))
        return cgutils.pack_array(builder, cells)

    return Pointer(start.to, shape)(start, offsets, last, count), codegen


@operation
def down(_: Any, start: Any, offsets: Any, last: Any, rows: Any) -> Definition:
    """A column of `rows` pointers: start + i * offsets, or start + offsets[i] for a table.

    Those past index `last` repeat that one, so that a short tile needs no kernel of its own.
    """
    return _fan_out(start, offsets, last, rows, (literal(rows), 1))


@operation
def across(_: Any, start: Any, offsets: Any, last: Any, columns: Any) -> Definition:
    """As `down`, but a row."""
    return _fan_out(start, offsets, last, columns, (1, literal(columns)))


@operation
def grid(_: Any, row: Any, stride: Any, rows: Any) -> Definition:
    """Repeat a row of pointers downwards, each time `stride` further on."""
    result = Pointer(row.to, (literal(rows), row.shape[1]))

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        cells = [
            advance(builder, top, row.to, builder.mul(args[1], I64(index)))
            for top in cgutils.unpack_tuple(builder, args[0])
            for index in range(literal(rows))
        ]
        return cgutils.pack_array(builder, cells)

    return result(row, stride, rows), codegen


def _type_move(_: Any) -> Any:
    def typer(start: types.Type, count: types.Type) -> Pointer | None:
        return start if isinstance(start, Pointer) and isinstance(count, types.Integer) else None

    return typer


type_callable(operator.add)(_type_move)
type_callable(operator.sub)(_type_move)


@lower_builtin(operator.add, Pointer, types.Integer)
def _add(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    start = signature.return_type
    _, codegen = each(start, signature.args, lambda b, at, n: advance(b, at, start.to, n))
    return codegen(context, builder, signature, args)


@lower_builtin(operator.sub, Pointer, types.Integer)
def _subtract(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    return _add(context, builder, signature, (args[0], builder.neg(args[1])))


@lower_cast(Pointer, Pointer)
def _tag(context: Any, builder: ir.IRBuilder, have: Pointer, want: Pointer, value: Any) -> Any:
    """A plain pointer may fill a record's TAGGED field."""
    if want.to != TAGGED or have.to not in TAGS or have.to == ABSENT:
        raise TypeError(f"cannot use {have} as {want}")
    word = builder.shl(builder.ptrtoint(builder.extract_value(value, 0), I64), I64(TAG_BITS))
    tagged = builder.inttoptr(builder.or_(word, I64(TAGS.index(have.to))), ADDRESS)
    return cgutils.pack_array(builder, [tagged])
