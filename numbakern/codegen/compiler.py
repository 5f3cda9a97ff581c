"""From a Python function to object code. Every compiler option is set here.

Numba types and lowers the function, and LLVM then optimises it once, for `TARGET`. Numba's own
back end is left out: it would optimise twice, and can only emit code for the host.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from .datatypes import ADDRESS, I64, Definition
from .records import field_type
from .target import TARGET

Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel's entry is `void (int64, int64, Job *)`, the callback type of torch's thread pool.
# A Job is the index of the next task, the number of tasks, and then the kernel's record.
ENTRY = ir.FunctionType(ir.VoidType(), [I64, I64, ADDRESS])


class _UnoptimisedLibrary(codegen.AOTCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Left to `_optimise`."""

    def _optimize_final_module(self) -> None:
        """Left to `_optimise`."""


@cache
def _codegen() -> Any:
    return codegen.AOTCPUCodegen("numbakern")


def _lower_function(
    function: Callable[..., Any], is_inline: bool, arguments: tuple[Any, ...]
) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites, flags.forceinline = True, is_inline
    flags.error_model = "numpy"  # no test for zero before each division
    library = _UnoptimisedLibrary(_codegen(), function.__name__)
    typing, context = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(typing, context, function, arguments, None, flags, {}, library)


def inline(function: Function) -> Function:
    """Mark a function that kernels call. Numba lowers it once, and LLVM copies it into callers."""
    return _callable(function, is_inline=True)


def outline(function: Function) -> Function:
    """As `inline`, but it stays a call: for a hot loop that needs every register to itself."""
    return _callable(function, is_inline=False)


def _callable(function: Function, is_inline: bool) -> Function:
    lowered = cache(partial(_lower_function, function, is_inline))

    def define(_: Any, *arguments: Any) -> Definition:
        body = lowered(arguments)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            context.add_linking_libs([body.library])
            return _call(context, builder, body.fndesc, values, () if is_inline else ("noinline",))

        return body.signature, emit

    own = inspect.signature(function)
    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    define.__signature__ = own.replace(parameters=[first, *own.parameters.values()])  # type: ignore[attr-defined]
    define.__name__ = function.__name__
    return cast(Function, intrinsic(define))


def _call(context: Any, builder: ir.IRBuilder, body: Any, values: Any, attributes: Any = ()) -> Any:
    """Call a lowered function. Kernels raise nothing, so its status is not looked at."""
    callee = context.declare_function(builder.module, body)
    return context.call_conv.call_function(
        builder, callee, body.restype, body.argtypes, values, attributes
    )[1]


def _plain_entry(context: Any, module: ir.Module, body: Any) -> None:
    """A C function of as many integers as the Python one."""
    function = ir.Function(module, ir.FunctionType(I64, [I64] * len(body.argtypes)), module.name)
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(_call(context, builder, body, function.args))


def _task_entry(context: Any, module: ir.Module, body: Any) -> None:
    """The loop that each thread runs: claim the next task and do it, until there are none."""
    function = ir.Function(module, ENTRY, module.name)
    start, claim, work, done = (function.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(start)
    header = builder.bitcast(function.args[2], I64.as_pointer())
    tasks = builder.load(builder.gep(header, [I64(1)]))
    record = context.get_value_type(body.argtypes[0]).as_pointer()
    job = builder.load(builder.bitcast(builder.gep(header, [I64(2)]), record))
    builder.branch(claim)
    builder.position_at_end(claim)
    index = builder.atomic_rmw("add", header, I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", index, tasks), work, done)
    builder.position_at_end(work)
    _call(context, builder, body, [job, index])
    builder.branch(claim)
    builder.position_at_end(done)
    builder.ret_void()


@global_compiler_lock
def _lower(function: Callable[..., Any], symbol: str) -> str:
    """`function` is a task, or takes and returns integers."""
    arguments = tuple(
        field_type(p.annotation) for p in inspect.signature(function).parameters.values()
    )
    body, context = _lower_function(function, True, arguments), cpu_target.target_context
    module = context.create_module(symbol)
    (_plain_entry if arguments[0] == types.int64 else _task_entry)(context, module, body.fndesc)
    whole = _UnoptimisedLibrary(_codegen(), symbol)
    whole.add_ir_module(module)
    whole.add_linking_library(body.library)
    whole.finalize()
    return str(whole.get_llvm_str())


def new_machine() -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(TARGET.triple).create_target_machine(
        cpu=TARGET.cpu,
        features=TARGET.features,
        opt=3,
        reloc="static" if TARGET.is_x86 else "default",
        codemodel="jitdefault",
        jit=True,
    )


_machine = cache(new_machine)


def _optimise(function: Callable[..., Any], symbol: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(_lower(function, symbol))
    module.triple, module.data_layout = TARGET.triple, str(_machine().target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"
    # Level 3 is the first that hoists tests of flags out of loops.
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    # The kernels are already vectors and tiles; LLVM's attempts would only cost compile time.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(function: Callable[..., Any], symbol: str) -> bytes:
    return bytes(_machine().emit_object(_optimise(function, symbol)))


def assembly(function: Callable[..., Any], symbol: str) -> str:
    return str(_machine().emit_assembly(_optimise(function, symbol)))
