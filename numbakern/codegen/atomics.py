"""What threads need to share out work: counters, a pause, and a call through an address."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ._compat.names import cgutils, signature
from .datatypes import I32, I64, Definition, PointerTo, call, each, resize
from .records import as_declared
from .target import TARGET
from .vectors import operation


@operation
def fetch_add(_: Any, counter: PointerTo, amount: Any) -> Definition:
    """Add to an int64 and return what it held. Earlier writes become visible with the new value."""

    def emit(builder: ir.IRBuilder, address: Any, more: Any) -> Any:
        word = builder.bitcast(address, I64.as_pointer())
        return builder.atomic_rmw("add", word, resize(builder, more, I64), "acq_rel")

    return each(types.int64, (counter, amount), emit)


@operation
def publish(_: Any, counter: PointerTo, value: Any) -> Definition:
    """Write an int64. Earlier writes become visible with it."""

    def emit(builder: ir.IRBuilder, address: Any, x: Any) -> None:
        word = builder.bitcast(address, I64.as_pointer())
        builder.store_atomic(resize(builder, x, I64), word, "release", 8)

    return each(types.void, (counter, value), emit)


@operation
def observe(_: Any, counter: PointerTo) -> Definition:
    """Read an int64 afresh, and with it see all that was written before it was changed."""

    def emit(builder: ir.IRBuilder, address: Any) -> Any:
        return builder.load_atomic(builder.bitcast(address, I64.as_pointer()), "acquire", 8)

    return each(types.int64, (counter,), emit)


@operation
def pause(_: Any) -> Definition:
    """Tell the core that this loop is only waiting."""

    def codegen(context: Any, builder: ir.IRBuilder, *_: Any) -> Any:
        if TARGET.is_x86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif TARGET.is_arm:
            call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))
        return context.get_dummy_value()

    return signature(types.void), codegen


def call_address(builder: ir.IRBuilder, address: Any, values: Sequence[Any]) -> Any:
    function = ir.FunctionType(I64, [I64] * len(values)).as_pointer()
    return builder.call(builder.inttoptr(address, function), values)


@operation
def call_at(_: Any, address: Any, arguments: types.BaseTuple) -> Definition:
    """Call the `Native` at `address` with a tuple of integers, and return its result."""

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        return call_address(builder, args[0], cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), codegen


@operation
def run(_: Any, kernel: Any, job: types.BaseTuple, task: Any) -> Definition:
    """Do one task of the `Kernel` at the address `kernel`, and return its result."""

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        record = cgutils.alloca_once_value(builder, as_declared(context, builder, args[1], job))
        return call_address(builder, args[0], [builder.ptrtoint(record, I64), args[2]])

    return types.int64(types.int64, job, types.int64), codegen
