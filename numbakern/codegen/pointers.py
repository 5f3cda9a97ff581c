"""Making pointers, moving them, and forming tiles of them."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from ._compat.names import cgutils
from .datatypes import ADDRESS, I8, I64, Definition, PointerTo, Shape, each, resize
from .formats import DYNAMIC, DYNAMIC_FORMATS, NUMPY_FORMATS, VIEWED_FLOATS, Format
from .records import record_type, size_of
from .target import CACHE_LINE
from .vectors import given, literal, operation


def _pointee(argument: types.Type) -> types.Type:
    """The type that a kernel means when it names a format or a record class."""
    if isinstance(argument, types.NamedTupleClass):
        return record_type(argument.instance_class)
    return argument.instance_type


def _size(pointee: types.Type) -> int:
    return pointee.size if isinstance(pointee, Format) else size_of(pointee)


def _plain(builder: ir.IRBuilder, cell: Any) -> Any:
    """The address alone, of any pointer."""
    return cell if cell.type == ADDRESS else builder.extract_value(cell, 0)


def advance(builder: ir.IRBuilder, cell: Any, pointee: types.Type, count: Any) -> Any:
    count = resize(builder, count, I64)
    if pointee != DYNAMIC:
        return builder.gep(cell, [builder.mul(count, I64(_size(pointee)))])
    sizes = ir.Constant(ir.VectorType(I64, 4), [format.size for format in DYNAMIC_FORMATS])
    size = builder.extract_element(sizes, builder.extract_value(cell, 1))
    moved = builder.gep(_plain(builder, cell), [builder.mul(count, size)])
    return builder.insert_value(cell, moved, 0)


@operation
def pointer(_: Any, address: Any, to: Any) -> Definition:
    """An integer address, or another pointer, as a pointer to a format or a record class."""

    def emit(builder: ir.IRBuilder, value: Any, _: Any) -> Any:
        if isinstance(address, PointerTo):
            return _plain(builder, value)
        return builder.inttoptr(value, ADDRESS)

    result = PointerTo(_pointee(to), getattr(address, "shape", (1, 1)))
    return each(result, (address, to), emit)


@operation
def floats_at(_: Any, address: Any, number: Any) -> Definition:
    """A pointer, as one to floats in the format that has this place in `DYNAMIC_FORMATS`."""

    def emit(builder: ir.IRBuilder, value: Any, place: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, [value, place])

    return each(PointerTo(DYNAMIC), (address, number), emit)


@operation
def address_of(_: Any, plain: Any) -> Definition:
    return each(types.int64, (plain,), lambda builder, x: builder.ptrtoint(x, I64))


def _into(array: types.Array, pointee: types.Type, *more: types.Type) -> Definition:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        cell = builder.bitcast(data, ADDRESS)
        if pointee == DYNAMIC:
            number = I64(DYNAMIC_FORMATS.index(VIEWED_FLOATS[array.dtype]))
            cell = cgutils.make_anonymous_struct(builder, [cell, number])
        return cgutils.pack_array(builder, [cell])

    return PointerTo(pointee)(array, *more), codegen


@operation
def elements(_: Any, array: types.Array) -> Definition:
    """A pointer to a numpy array's first element. The caller keeps the array alive."""
    return _into(array, NUMPY_FORMATS[array.dtype])


@operation
def floats(_: Any, values: Any) -> Definition:
    """A view of a float tensor, or a pointer to floats, as `Floats`."""
    if isinstance(values, types.Array):
        return _into(values, DYNAMIC)
    number = I64(DYNAMIC_FORMATS.index(values.to))
    return each(
        PointerTo(DYNAMIC), (values,), lambda b, at: cgutils.make_anonymous_struct(b, [at, number])
    )


@operation
def records_in(_: Any, array: types.Array, record: Any) -> Definition:
    """A pointer to the first record in what `table` made."""
    return _into(array, _pointee(record), record)


@operation
def within(_: Any, scratch: types.Array, offsets: types.BaseTuple) -> Definition:
    """A record whose pointers hold byte offsets into `scratch`, with those made addresses.

    An offset of 0 stays null. `Floats` and the fields of inner records stay as they are.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        data = context.make_array(scratch)(context, builder, args[0]).data
        base, record = builder.bitcast(data, ADDRESS), args[1]
        for index, kind in enumerate(offsets):
            if not isinstance(kind, PointerTo) or kind.to == DYNAMIC:
                continue
            offset = builder.extract_value(record, [index, 0])
            address = builder.gep(base, [builder.ptrtoint(offset, I64)])
            address = builder.select(cgutils.is_null(builder, offset), offset, address)
            record = builder.insert_value(record, address, [index, 0])
        return record

    return offsets(scratch, offsets), codegen


@operation
def void(_: Any, address: Any) -> Definition:
    """An integer address or a pointer, as `numba.carray` takes it."""

    def emit(builder: ir.IRBuilder, value: Any) -> Any:
        is_pointer = isinstance(address, PointerTo)
        return _plain(builder, value) if is_pointer else builder.inttoptr(value, ADDRESS)

    return each(types.voidptr, (address,), emit)


@operation
def exists(_: Any, address: Any) -> Definition:
    """Whether a pointer is other than null."""
    return each(types.boolean, (address,), lambda b, x: cgutils.is_not_null(b, _plain(b, x)))


@operation
def stack(_: Any, format: Any, count: Any, alignment: Any = None) -> Definition:
    """Room for a compile-time `count` of numbers or records, uninitialised, until the
    function returns.
    """

    def emit(builder: ir.IRBuilder, *_: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(I8, literal(count) * _size(_pointee(format))))
        room.align = literal(alignment, CACHE_LINE)
        return builder.bitcast(room, ADDRESS)

    return each(PointerTo(_pointee(format)), given(format, count, alignment), emit)


def _fan_out(
    start: PointerTo, offsets: types.Type, last: types.Type, count: Any, shape: Shape
) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        cells = []
        for index in range(literal(count)):
            clamped = builder.select(
                builder.icmp_signed("<", args[2], I64(index)), args[2], I64(index)
            )
            if isinstance(offsets, PointerTo):
                table = builder.bitcast(builder.extract_value(args[1], 0), I64.as_pointer())
                offset = builder.load(builder.gep(table, [clamped]))
            else:
                offset = builder.mul(clamped, args[1])
            cells.append(advance(builder, builder.extract_value(args[0], 0), start.to, offset))
        return cgutils.pack_array(builder, cells)

    return PointerTo(start.to, shape)(start, offsets, last, count), codegen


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
    result = PointerTo(row.to, (literal(rows), row.shape[1]))

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        cells = [
            advance(builder, top, row.to, builder.mul(args[1], I64(index)))
            for top in cgutils.unpack_tuple(builder, args[0])
            for index in range(literal(rows))
        ]
        return cgutils.pack_array(builder, cells)

    return result(row, stride, rows), codegen


def _type_move(_: Any) -> Any:
    def typer(start: types.Type, count: types.Type) -> PointerTo | None:
        return start if isinstance(start, PointerTo) and isinstance(count, types.Integer) else None

    return typer


type_callable(operator.add)(_type_move)
type_callable(operator.sub)(_type_move)


@lower_builtin(operator.add, PointerTo, types.Integer)
def _add(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    start = signature.return_type
    _, codegen = each(start, signature.args, lambda b, at, n: advance(b, at, start.to, n))
    return codegen(context, builder, signature, args)


@lower_builtin(operator.sub, PointerTo, types.Integer)
def _subtract(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    return _add(context, builder, signature, (args[0], builder.neg(args[1])))
