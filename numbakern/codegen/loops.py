"""How a `prange` reaches our threads.

Numba finds the loop and what it reads from outside. Here its body becomes a C function of those
values and the loop's index, which is handed to the function that is `linked` under `SHARE_LOOP`.
Numba's own launch, and with it its threading layer, is left out.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ._compat import hook
from ._compat.names import cgutils
from .atomics import call_address
from .datatypes import I32, I64, Definition
from .symbols import address_named
from .vectors import operation

SHARE_LOOP = "share_loop"  # (body, closure, count): returns once body(closure, i) has run for all i
HOLD_TEAM = "hold_team"  # (work, lead, closure): 1 if lead(closure, 0) has run, and otherwise 0


def _function(module: ir.Module, name: str, kind: ir.FunctionType) -> ir.IRBuilder:
    function = ir.Function(module, kind, module.get_unique_name(name))
    function.linkage = "internal"
    return ir.IRBuilder(function.append_basic_block())


def _callback(module: ir.Module, closure: Any) -> tuple[ir.IRBuilder, Any, Any]:
    """A new function of a closure's address and an index: its builder, and those two."""
    builder = _function(module, "callback", ir.FunctionType(I64, [I64, I64]))
    address, index = builder.function.args
    return builder, builder.inttoptr(address, closure.type), index


def _closure(builder: ir.IRBuilder, values: list[Any]) -> Any:
    return cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))


def lower_loop(loop: hook.Loop) -> None:
    """A body can hand back nothing but through memory: no sum, and no exception."""
    builder, convention = loop.builder, loop.context.call_conv
    closure = _closure(builder, loop.captured_values())

    kind = convention.get_function_type(types.none, (types.int64, types.int64))
    body = _function(builder.module, "body", kind)
    address, index = convention.get_arguments(body.function)
    values = body.load(body.inttoptr(address, closure.type))
    loop.lower_body(body, cgutils.unpack_tuple(body, values), index)

    entry, _, _ = _callback(builder.module, closure)
    convention.call_function(
        entry, body.function, types.none, (types.int64, types.int64), entry.function.args
    )
    entry.ret(I64(0))
    arguments = entry.function.ptrtoint(I64), builder.ptrtoint(closure, I64), loop.count()
    call_address(builder, address_named(builder, SHARE_LOOP), arguments)


@operation
def hold_team(_: Any, work: Any) -> Definition:
    """From here to its end, the calling function's loops and those of its callees share one team of
    threads. `work` is about how many bytes they read. Without a team, a loop is a serial one.

    A pool only lends its threads for a call, so the function is entered a second time from inside
    that call. Whatever comes before this line so runs twice, and must have no effect.
    """

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        if hook.HAS_LOOP_HOOK:
            closure = _closure(builder, [I32(0), *builder.function.args])
            lead, own, _ = _callback(builder.module, closure)
            _, *arguments = cgutils.unpack_tuple(lead, lead.load(own))
            lead.store(lead.call(builder.function, arguments), cgutils.gep(lead, own, 0, 0))
            lead.ret(I64(0))
            words = args[0], lead.function.ptrtoint(I64), builder.ptrtoint(closure, I64)
            has_run = call_address(builder, address_named(builder, HOLD_TEAM), words)
            with builder.if_then(cgutils.is_not_null(builder, has_run)):
                builder.ret(builder.load(cgutils.gep(builder, closure, 0, 0)))
        return context.get_dummy_value()

    return types.void(types.int64), codegen
