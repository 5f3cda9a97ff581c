"""From a Python function to object code. Every compiler option is set here.

Numba types and lowers the function, and LLVM then optimises it once, for `TARGET`. Numba's own
back end is left out: it would optimise twice, and can only emit code for the host.
"""

import inspect
import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from . import identity
from ._compat.lowering import lower, new_library, target_context
from .datatypes import I64, Definition
from .records import field_type
from .target import TARGET

Function = TypeVar("Function", bound=Callable[..., Any])
_CAN_BE_NEAR = TARGET.is_x86 and os.name == "posix"


def inline(function: Function) -> Function:
    """Mark a function that kernels call. Numba lowers it once, and LLVM copies it into callers."""
    return _callable(function, is_inline=True)


def outline(function: Function) -> Function:
    """As `inline`, but it stays a call: for a hot loop that needs every register to itself."""
    return _callable(function, is_inline=False)


def _callable(function: Function, is_inline: bool) -> Function:
    @cache
    def lowered(arguments: tuple[Any, ...], _digest: str | None) -> Any:
        return lower(function, arguments, is_inline)

    def define(_: Any, *given: Any) -> Definition:
        # Numba's own threads count a `prange` in uint64, whose sum with an int64 is a float.
        arguments = tuple(types.int64 if kind == types.uint64 else kind for kind in given)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            body = lowered(arguments, identity.latest.get(function))
            context.add_linking_libs([body.library])
            return _call(context, builder, body.fndesc, values, () if is_inline else ("noinline",))

        return lowered(arguments, identity.latest.get(function)).signature, emit

    own = inspect.signature(function)
    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    define.__signature__ = own.replace(parameters=[first, *own.parameters.values()])  # type: ignore[attr-defined]
    define.__name__ = function.__name__
    callable_in_kernels = intrinsic(define)
    callable_in_kernels.__wrapped__ = function
    return cast(Function, callable_in_kernels)


def _call(context: Any, builder: ir.IRBuilder, body: Any, values: Any, attributes: Any = ()) -> Any:
    """Call a lowered function. Kernels raise nothing, so its status is not looked at."""
    callee = context.declare_function(builder.module, body)
    return context.call_conv.call_function(
        builder, callee, body.restype, body.argtypes, values, attributes
    )[1]


def _entry(context: Any, module: ir.Module, body: Any) -> None:
    """A C function of integers. A record is passed by its address, and no result becomes 0."""
    function = ir.Function(module, ir.FunctionType(I64, [I64] * len(body.argtypes)), module.name)
    builder = ir.IRBuilder(function.append_basic_block())
    values = [
        builder.load(builder.inttoptr(word, context.get_value_type(kind).as_pointer()))
        if isinstance(kind, types.BaseTuple)
        else word
        for word, kind in zip(function.args, body.argtypes, strict=True)
    ]
    result = _call(context, builder, body, values)
    builder.ret(I64(0) if body.restype == types.none else result)


def _lower(function: Callable[..., Any], parameters: tuple[Any, ...], symbol: str) -> str:
    body, context = lower(function, tuple(map(field_type, parameters)), True), target_context()
    module = context.create_module(symbol)
    _entry(context, module, body.fndesc)
    whole = new_library(symbol)
    whole.add_ir_module(module)
    whole.add_linking_library(body.library)
    whole.finalize()
    return str(whole.get_llvm_str())


def new_machine(is_near: bool = _CAN_BE_NEAR, level: int = 3) -> llvm.TargetMachine:
    """With the JIT's usual model of far addresses, x86 would load a loop's constants in each round.

    Near ones need a kernel's code and constants in one block, which `native.py` sees to.
    """
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(TARGET.triple).create_target_machine(
        cpu=TARGET.cpu,
        features=TARGET.features,
        opt=level,
        reloc="pic" if is_near else "static" if TARGET.is_x86 else "default",
        codemodel="small" if is_near else "jitdefault",
        jit=True,
    )


_machine = cache(new_machine)


def _run_passes(module: llvm.ModuleRef, level: int) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    # The kernels are already vectors and tiles; LLVM's attempts would only cost compile time.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)


def object_code_of_loops(module: llvm.ModuleRef) -> bytes:
    """For a `threaded` function, which only hands out tasks, and which Numba's engine loads."""
    _run_passes(module, level=1)
    return bytes(_machine(is_near=False, level=1).emit_object(module))


def _optimise(code: str, symbol: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(code)
    module.triple, module.data_layout = TARGET.triple, str(_machine().target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"
    _run_passes(module, level=3)  # the first that hoists tests of flags out of loops
    # The loader forgets to reserve room for its table of C functions. This gets it a page.
    module.link_in(llvm.parse_assembly(f'@"{symbol}.room" = global i64 1'))
    return module


def object_code(function: Callable[..., Any], parameters: tuple[Any, ...], symbol: str) -> bytes:
    return bytes(_machine().emit_object(_optimise(_lower(function, parameters, symbol), symbol)))


def assembly(function: Callable[..., Any], parameters: tuple[Any, ...], symbol: str) -> str:
    return str(_machine().emit_assembly(_optimise(_lower(function, parameters, symbol), symbol)))
