"""What threads need to share out work: counters, a pause, and a call through an address."""

from typing import Any

from llvmlite import ir
from numba import types

from ._compat import signature
from .datatypes import I32, I64, Definition, PointerTo, call, each, resize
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
def observe(_: Any, counter: PointerTo) -> Definition:
    """Read an int64 afresh, and with it see all that was written before it was added to."""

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


@operation
def call_at(_: Any, address: Any, arguments: types.BaseTuple) -> Definition:
    """Call the `Native` at `address` with a tuple of integers, and return its result."""

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        values = [builder.extract_value(args[1], i) for i in range(len(arguments))]
        function = ir.FunctionType(I64, [I64] * len(values)).as_pointer()
        return builder.call(builder.inttoptr(args[0], function), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), codegen
