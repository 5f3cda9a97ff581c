"""Reading and writing through pointers, at any alignment, and never past a given count."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin

from ._compat.names import AbstractTemplate, cgutils, infer_global
from .datatypes import (
    I32,
    I64,
    Definition,
    PointerTo,
    VectorOf,
    call,
    each,
    element_ir,
    spread,
    suffix,
)
from .formats import ABSENT, DYNAMIC, DYNAMIC_FORMATS, Format, narrow, widen
from .pointers import advance
from .records import as_declared
from .target import CACHE_LINE, LANES, TARGET
from .vectors import given, literal, operation


def _cases(builder: ir.IRBuilder, key: Any, cases: list[Callable[[], Any]]) -> Any:
    """Emit `cases[key]()` for a run-time key. The last case is taken to be the usual one."""
    blocks = [builder.append_basic_block() for _ in cases]
    end = builder.append_basic_block()
    switch = builder.switch(key, blocks[-1])
    for number, block in enumerate(blocks[:-1]):
        switch.add_case(key.type(number), block)
    if len(cases) == 2:
        switch.set_weights([1000, 1])
    results = []
    for case, block in zip(cases, blocks, strict=True):
        builder.position_at_end(block)
        results.append((case(), builder.block))
        builder.branch(end)
    builder.position_at_end(end)
    if results[0][0] is None:
        return None
    merged = builder.phi(results[0][0].type)
    for result in results:
        merged.add_incoming(*result)
    return merged


def _whole_or_part(
    builder: ir.IRBuilder, count: Any, lanes: int, whole: Callable[[], Any], part: Callable[[], Any]
) -> Any:
    if count is None:
        return whole()
    return _cases(builder, builder.icmp_signed(">=", count, I64(lanes)), [part, whole])


def _mask(builder: ir.IRBuilder, count: Any, lanes: int) -> Any:
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))  # `count` is small here
    return builder.icmp_signed("<", numbers, spread(builder, count, numbers.type))


def _copy(builder: ir.IRBuilder, to: Any, source: Any, count: Any, format: Format) -> None:
    count = builder.select(builder.icmp_signed("<", count, I64(0)), I64(0), count)
    cgutils.raw_memcpy(builder, to, source, count, format.size)


def _on_stack(builder: ir.IRBuilder, values: Any) -> Any:
    """Numba's own helper would also zero the room, on the usual path too."""
    with builder.goto_entry_block():
        room = builder.alloca(values.type)
    builder.store(values, room)
    return room


def _read(builder: ir.IRBuilder, address: Any, format: Format, lanes: int, count: Any) -> Any:
    computed = ir.VectorType(element_ir(format.computed), lanes)
    if format == ABSENT:
        return computed(None)
    if format == DYNAMIC:
        plain, number = cgutils.unpack_tuple(builder, address, 2)

        def case(format: Format) -> Callable[[], Any]:
            return lambda: _read(builder, plain, format, lanes, count)

        return _cases(builder, number, list(map(case, DYNAMIC_FORMATS)))

    stored = ir.VectorType(element_ir(format.stored), lanes)
    address = builder.bitcast(address, stored.as_pointer())

    def part() -> Any:
        if TARGET.has_masks:
            name, mask = f"llvm.masked.load.{suffix(stored)}.p0", _mask(builder, count, lanes)
            return call(builder, name, stored, address, I32(1), mask, stored(None))
        room = _on_stack(builder, stored(None))
        _copy(builder, room, address, count, format)
        return builder.load(room)

    values = _whole_or_part(builder, count, lanes, lambda: builder.load(address, align=1), part)
    return widen(builder, values, format)


def _write(builder: ir.IRBuilder, address: Any, format: Format, values: Any, count: Any) -> None:
    if format == ABSENT:
        return
    if format == DYNAMIC:
        plain, number = cgutils.unpack_tuple(builder, address, 2)

        def case(format: Format) -> Callable[[], Any]:
            return lambda: _write(builder, plain, format, values, count)

        _cases(builder, number, list(map(case, DYNAMIC_FORMATS)))
        return

    stored = narrow(builder, values, format)
    address, lanes = builder.bitcast(address, stored.type.as_pointer()), stored.type.count

    def whole() -> None:
        builder.store(stored, address, align=1)

    def part() -> None:
        if TARGET.has_masks:
            name = f"llvm.masked.store.{suffix(stored.type)}.p0"
            call(
                builder, name, ir.VoidType(), stored, address, I32(1), _mask(builder, count, lanes)
            )
        else:
            _copy(builder, address, _on_stack(builder, stored), count, format)

    _whole_or_part(builder, count, lanes, whole, part)


@operation
def load(_: Any, source: Any, count: Any = None, lanes: Any = None) -> Definition:
    """Read a vector, widened for computing. Lanes from `count` on are zero, and are not read."""
    result = VectorOf(source.to.computed, literal(lanes, LANES), source.shape)
    is_counted = isinstance(count, types.Integer)

    def emit(builder: ir.IRBuilder, address: Any, count: Any, _: Any) -> Any:
        return _read(builder, address, source.to, result.lanes, count if is_counted else None)

    return each(result, given(source, count, lanes), emit)


@operation
def store(_: Any, destination: Any, values: Any, count: Any = None) -> Definition:
    """Write a vector, or its first `count` lanes, rounded to the pointer's format."""
    is_counted = isinstance(count, types.Integer)

    def emit(builder: ir.IRBuilder, address: Any, x: Any, count: Any) -> None:
        _write(builder, address, destination.to, x, count if is_counted else None)

    return each(types.void, given(destination, values, count), emit)


@operation
def copy(_: Any, destination: Any, source: Any, count: Any) -> Definition:
    """Copy `count` numbers between places that do not overlap."""
    return each(
        types.void,
        (destination, source, count),
        lambda b, to, at, n: _copy(b, to, at, n, source.to),
    )


@operation
def broadcast(_: Any, source: Any) -> Definition:
    """Read one number into every lane."""
    result = VectorOf(source.to.computed, LANES, source.shape)

    def emit(builder: ir.IRBuilder, address: Any) -> Any:
        value = builder.extract_element(_read(builder, address, source.to, 1, None), I32(0))
        return spread(builder, value, result.cell)

    return each(result, (source,), emit)


def _prefetching(source: Any, lanes: Any, locality: int) -> Definition:
    def emit(builder: ir.IRBuilder, address: Any, _: Any) -> None:
        read, keep, data = I32(0), I32(locality), I32(1)
        size = 0 if source.to == ABSENT else literal(lanes) * source.to.size
        for offset in range(0, size, CACHE_LINE):
            line = builder.gep(address, [I64(offset)])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, keep, data)

    return each(types.void, given(source, lanes), emit)


@operation
def prefetch(_: Any, source: Any, lanes: Any = None) -> Definition:
    """Start fetching the cache lines of `lanes` numbers, or of one. Any address is harmless."""
    return _prefetching(source, lanes, 3)


@operation
def prefetch_far(_: Any, source: Any, lanes: Any = None) -> Definition:
    """As `prefetch`, but only into the second-level cache, which can wait for more lines."""
    return _prefetching(source, lanes, 2)


@infer_global(operator.getitem)
@infer_global(operator.setitem)
class _Indexing(AbstractTemplate):
    """`pointer[i]` reads or writes one number or one record."""

    def generic(self, args: Any, _: Any) -> Any:
        if not isinstance(args[0], PointerTo):
            return None
        item = getattr(args[0].to, "computed", args[0].to)
        if len(args) == 2:
            return item(args[0], types.int64)
        return types.void(args[0], types.int64, item if isinstance(args[0].to, Format) else args[2])


@lower_builtin(operator.getitem, PointerTo, types.Integer)
def _get(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    to = signature.args[0].to
    address = advance(builder, builder.extract_value(args[0], 0), to, args[1])
    if isinstance(to, Format):
        return builder.extract_element(_read(builder, address, to, 1, None), I32(0))
    return builder.load(builder.bitcast(address, context.get_value_type(to).as_pointer()))


@lower_builtin(operator.setitem, PointerTo, types.Integer, types.Any)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    to = signature.args[0].to
    address = advance(builder, builder.extract_value(args[0], 0), to, args[1])
    if isinstance(to, Format):
        _write(builder, address, to, spread(builder, args[2], ir.VectorType(args[2].type, 1)), None)
    else:
        record = as_declared(context, builder, args[2], signature.args[2])
        builder.store(record, builder.bitcast(address, record.type.as_pointer()))
    return context.get_dummy_value()
