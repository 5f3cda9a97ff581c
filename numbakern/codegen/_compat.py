"""Every name of Numba and numpy that we use and that they do not promise to keep.

Nothing compiles without the first group, so a missing one is an ImportError that names the remedy.
The others only cost speed.
"""

import copy
import ctypes
import dis
import gc
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from types import BuiltinFunctionType, CodeType
from typing import Any

import numba.extending

try:
    from numba.core import cgutils, codegen, compiler, serialize
    from numba.core.caching import NullCache
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.cpu_options import ParallelOptions
    from numba.core.extending import _Intrinsic
    from numba.core.registry import cpu_target
    from numba.core.typing.templates import (
        AbstractTemplate,
        builtin_registry,
        infer_global,
        signature,
    )

    _Library, _Codegen = codegen.AOTCodeLibrary, codegen.AOTCPUCodegen
    _Flags, _compile = compiler.Flags, compiler.compile_extra
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"numbakern cannot use numba {numba.__version__} ({error}); upgrade numbakern, or run: "
        "pip install 'numba<0.69'"
    ) from error

__all__ = ["AbstractTemplate", "cgutils", "global_compiler_lock", "infer_global", "signature"]

UNCACHEABLE = "numba.dynamic.globals"  # what the names of such addresses start with

try:
    from numba.core import analysis, compiler_machinery, typed_passes
    from numba.core.lowering import Lower
    from numba.parfors import parfor, parfor_lowering

    _ = (
        (analysis.compute_use_defs, codegen.JITCodeLibrary, parfor.get_parfor_params),
        (parfor.Parfor, parfor_lowering.ParforLower.lower_inst, Lower.loadvar, Lower.storevar),
        (typed_passes.ParforPass, typed_passes.NativeParforLowering.lowering_class),
    )
    _used = {"blkmap", "varmap", "builder", "function", "entry_block", "call_helper"}
    HAS_LOOP_HOOK = _used <= {
        *Lower.__init__.__code__.co_names,
        *Lower.setup_function.__code__.co_names,
    }
except (ImportError, AttributeError):
    HAS_LOOP_HOOK = False

# Our code has no use for these passes, which would only add to the time to compile it.
_UNUSED_PASSES = {
    *("with_lifting", "inline_closure_likes", "make_function_op_code_to_jit_function"),
    *("inline_inlinables", "find_literally", "literal_unroll", "LiteralPropagation"),
    *("pre_parfor_pass", "parfor_fusion_pass", "parfor_prelowering_pass"),
    *("nopython_supported_feature_validation", "annotate_types", "dump_parfor_diagnostics"),
}


class _UnoptimisedLibrary(_Library):  # type: ignore[misc, valid-type]
    def _optimize_functions(self, module: Any) -> None:
        """Left to our own pipeline."""

    def _optimize_final_module(self) -> None:
        """Left to our own pipeline."""

    def _get_module_for_linking(self) -> Any:
        """Numba's would copy it first, to keep a form that can run."""
        if self._shared_module is None:  # type: ignore[has-type]
            self._ensure_finalized()
            self._shared_module = self._final_module
            for function in self._final_module.functions:
                if not function.is_declaration and function.linkage.name == "external":
                    function.linkage = "linkonce_odr"
        return self._shared_module


@cache
def _codegen() -> Any:
    return _Codegen("numbakern")


def new_library(name: str) -> Any:
    return _UnoptimisedLibrary(_codegen(), name)


def target_context() -> Any:
    return cpu_target.target_context


@contextmanager
def compiling() -> Iterator[None]:
    """Hold Numba's lock, and overrule NUMBA_DISABLE_JIT: a kernel cannot run as plain Python.

    The garbage collector waits meanwhile. It would walk torch's objects again and again.
    """
    with global_compiler_lock:
        numba.config.reload_config()  # now, or the compiler would do it and undo the next line
        before, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        collects = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            numba.config.DISABLE_JIT = before
            if collects:
                gc.enable()


class _Remembering(numba.types.Function):
    """Numba tries dozens of templates at each `+`, several times over. This keeps the outcome."""

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if kws or any(isinstance(kind, numba.types.Array) for kind in args):
            return super().get_call_type(context, args, kws)  # it may follow the caller's flags
        if (key := (self, *args)) not in _outcomes:
            try:
                _outcomes[key] = super().get_call_type(context, args, kws)
            except numba.TypingError as error:
                _outcomes[key] = str(error)
        if isinstance(outcome := _outcomes[key], str):
            raise numba.TypingError(outcome)
        return outcome


numba.extending.register_model(_Remembering)(numba.extending.models.OpaqueModel)


class _Typing(type(cpu_target.typing_context)):  # type: ignore[misc]
    """Numba's own typing context, under methods of ours."""

    def __init__(self) -> None:
        self.__dict__ = vars(cpu_target.typing_context)

    def resolve_value_type(self, value: Any) -> Any:
        is_builtin = isinstance(value, BuiltinFunctionType)
        is_operator = is_builtin and value.__module__ == "_operator"
        value = stand_ins.get(value, value) if is_builtin else value
        kind = super().resolve_value_type(value)
        return _remembering(kind) if is_operator or isinstance(value, _Intrinsic) else kind


stand_ins: dict[Any, Any] = {}  # what our code means by a built-in function
_outcomes: dict[Any, Any] = {}
_remembering, _typing = cache(lambda kind: _Remembering(kind.templates)), _Typing()


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        self.state.typingctx = _typing
        self.state.targetctx = self.state.targetctx.subtarget(typing_context=_typing)
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        # The last one only marks where arrays are to be freed.
        unused = _UNUSED_PASSES | (
            set() if self.state.targetctx.enable_nrt else {"ir_legalization"}
        )
        passes.passes = [
            (self.replace(p), text) for p, text in passes.passes if p.name() not in unused
        ]
        return [passes]

    def replace(self, compiler_pass: Any) -> Any:
        return compiler_pass


def lower(function: Callable[..., Any], arguments: tuple[Any, ...], is_inline: bool) -> Any:
    """Numba's typing and lowering of a function, with no machine code made."""
    flags = _Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites, flags.forceinline, flags.fastmath = True, is_inline, False
    flags.error_model = "numpy"  # no test for zero before each division
    contexts, library = (cpu_target.typing_context, target_context()), new_library("body")
    return _compile(*contexts, function, arguments, None, flags, {}, library, _Pipeline)


class Loop:
    """A `prange` that Numba has found, at the moment when the code around it is lowered."""

    def __init__(self, lowerer: Any, found: Any) -> None:
        self._lowerer, self._blocks, (self._range,) = lowerer, found.loop_body, found.loop_nests
        self.builder, self.context = lowerer.builder, lowerer.context
        self._captured = sorted(found.params - {self._range.index_variable.name})
        assigned = set().union(*analysis.compute_use_defs(self._blocks).defmap.values())
        if (self._range.start, self._range.step) != (0, 1) or assigned & {*self._captured}:
            raise TypeError("this prange must take only a count, and set no variable from outside")
        for statement in found.init_block.body:
            lowerer.lower_inst(statement)

    def count(self) -> Any:
        stop, lowerer = self._range.stop, self._lowerer
        value, kind = lowerer.loadvar(stop.name), lowerer.typeof(stop.name)
        return self.context.cast(self.builder, value, kind, numba.int64)

    def captured_values(self) -> list[Any]:
        return list(map(self._lowerer.loadvar, self._captured))

    def lower_body(self, builder: Any, captured_values: list[Any], index: Any) -> None:
        """Into another function, which has Numba's calling convention and no result."""
        body, convention = copy.copy(self._lowerer), self.context.call_conv
        body.builder, body.function, body.entry_block = builder, builder.function, builder.block
        body.varmap, body.call_helper = {}, convention.init_call_helper(builder)
        body.blkmap = {label: builder.append_basic_block() for label in sorted(self._blocks)}
        names = [*self._captured, self._range.index_variable.name]
        for name, value in zip(names, [*captured_values, index], strict=True):
            body.storevar(value, name)
        builder.branch(body.blkmap[min(self._blocks)])
        for label, block in sorted(self._blocks.items()):
            builder.position_at_end(body.blkmap[label])
            body.lower_block(block)
            if not builder.block.is_terminated:
                convention.return_native_none(builder)


def _expect_loops(code: CodeType, found: int) -> None:
    """Numba makes a plain `range` of a `prange` that it overlooks, and does not say so."""
    if found != sum(step.argval == "prange" for step in dis.get_instructions(code)):
        message = f"a prange of {code.co_name} runs on one thread; take any `if` out of its count"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@cache
def _loop_pipeline(lower_loop: Callable[[Loop], None], emit: Callable[[Any], bytes]) -> Any:
    class Library(codegen.JITCodeLibrary):
        def _optimize_functions(self, module: Any) -> None:
            module.data_layout = self._final_module.data_layout

        def _optimize_final_module(self) -> None:
            self.code = self._compiled_object = emit(self._final_module)

        def _get_compiled_object(self) -> bytes:
            return self.code  # the engine has taken the other, in place of compiling for the host

    class Lowerer(parfor_lowering.ParforLower):
        def lower_inst(self, statement: Any) -> None:
            if isinstance(statement, parfor.Parfor):
                return lower_loop(Loop(self, statement))
            return super().lower_inst(statement)

    @compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
    class Lowering(typed_passes.NativeParforLowering):
        _name, lowering_class = "numbakern_lowering", Lowerer

        def run_pass(self, state: Any) -> Any:
            statements = [one for block in state.func_ir.blocks.values() for one in block.body]
            _expect_loops(state.func_id.code, sum(isinstance(s, parfor.Parfor) for s in statements))
            parfor.get_parfor_params(state.func_ir.blocks, False, {})
            state.reload_init.clear()  # which would start the threading layer on loading
            state.library = Library(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
            return super().run_pass(state)

    class Pipeline(_Pipeline):
        allocates: bool  # if not, no references to arrays are counted

        def define_pipelines(self) -> list[Any]:
            _look_only_for_prange(self.state)
            self.state.flags.no_cfunc_wrapper = {*self.state.args} != {numba.int64}
            self.state.targetctx = self.state.targetctx.subtarget(enable_nrt=self.allocates)
            return super().define_pipelines()

        def replace(self, compiler_pass: Any) -> Any:
            return Lowering if hasattr(compiler_pass, "lowering_class") else compiler_pass

    return Pipeline


def _look_only_for_prange(state: Any) -> None:
    """Numba cannot see what a loop does through a pointer, so it must never merge two."""
    others = "comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"
    has_loops = "prange" in state.func_id.code.co_names
    state.flags.auto_parallel = ParallelOptions(has_loops and dict.fromkeys(others, False))


def redirect_loops(
    dispatcher: Any,
    lower_loop: Callable[[Loop], None],
    emit: Callable[[Any], bytes],
    allocates: bool,
) -> None:
    """Have `lower_loop` lower each `prange` of a function, and `emit` its module's object code."""
    base = _loop_pipeline(lower_loop, emit)
    dispatcher._compiler.pipeline_class = type("Pipeline", (base,), {"allocates": allocates})
    dispatcher.targetoptions.update(no_rewrites=True, error_model="numpy")


@cache
def _sealing_pipeline(seal: Callable[[Any], Any]) -> Any:
    from numba.core import compiler_machinery, ir, ir_utils

    @compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
    class Sealing(compiler_machinery.FunctionPass):
        _name = "numbakern_sealing"

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            for block in state.func_ir.blocks.values():
                for loop in [found for found in block.body if hasattr(found, "loop_body")]:
                    for name in sorted(loop.params):
                        if isinstance(state.typemap[name], numba.types.BaseTuple):
                            self.reroute(state.typemap, block, loop, name)
            return True

        def reroute(self, kinds: Any, block: Any, loop: Any, name: str) -> None:
            names = name, f"{name}.sealed{loop.id}", f"{name}.opened{loop.id}"
            outer, sealed, inner = (ir.Var(block.scope, one, loop.loc) for one in names)
            kinds[sealed.name], kinds[inner.name] = seal(kinds[name]), kinds[name]
            ir_utils.replace_vars(loop.loop_body, {name: inner})
            block.body.insert(block.body.index(loop), ir.Assign(outer, sealed, loop.loc))
            content = ir.Expr.getattr(sealed, "content", loop.loc)
            loop.loop_body[min(loop.loop_body)].prepend(ir.Assign(content, inner, loop.loc))
            loop.params = loop.params - {name} | {sealed.name}

    class Pipeline(compiler.CompilerBase):
        def define_pipelines(self) -> list[Any]:
            _look_only_for_prange(self.state)
            passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
            for last in [p for p, _ in passes.passes if p.name() == "parfor_prelowering_pass"]:
                passes.add_pass_after(Sealing, last)
            passes.finalize()
            return [passes]

    return Pipeline


def leave_loops_to_numba(dispatcher: Any, seal: Callable[[Any], Any]) -> None:
    """A tuple that a `prange` reads from outside crosses as the `content` of a `seal`."""
    dispatcher._compiler.pipeline_class = _sealing_pipeline(seal)
    dispatcher.targetoptions.update(error_model="numpy")


def numbas_target() -> Any:
    """The CPU and the number of threads that Numba's own back end compiles for."""
    return target_context().codegen().magic_tuple(), numba.config.NUMBA_NUM_THREADS


def redirect_cache(
    dispatcher: Any,
    read: Callable[[str], bytes | None],
    write: Callable[[str, list[str], bytes], None],
) -> None:
    """Keep an `@njit` function's machine code through `read` and `write`, by a name for each
    signature. `write` is also told the `UNCACHEABLE` addresses in it. If Numba no longer asks this
    object, each process compiles for itself.
    """

    class Cache(NullCache):
        def load_overload(self, signature: Any, context: Any) -> Any:
            if (saved := read(repr(signature))) is None:
                return None
            if b"NRT_" in saved:  # it calls Numba's allocator, which is slow to load
                context.refresh()
            return compiler.CompileResult._rebuild(context, *pickle.loads(saved))

        def save_overload(self, signature: Any, result: Any) -> None:
            if (addresses := getattr(result.library, "_dynamic_globals", None)) is not None:
                # The last part would import each callee's module, for objects that ours lack.
                write(repr(signature), addresses, serialize.dumps((*result._reduce()[:-1], ())))

    if all(hasattr(compiler.CompileResult, method) for method in ("_reduce", "_rebuild")):
        dispatcher._cache = Cache()


ARRAY_WORDS = 7


def array_words(array: Any) -> list[int]:
    """A flat array as compiled code holds it: with no owner, and no Python object."""
    return [0, 0, array.size, array.itemsize, array.ctypes.data, array.size, array.itemsize]


@lru_cache(maxsize=1)
def _registered(count: int) -> dict[int, list[Any]]:
    kinds: dict[int, list[Any]] = {}
    for value, kind in builtin_registry.globals[:count]:
        kinds.setdefault(id(value), []).append(kind)
    return kinds


def overloads_of(function: Any) -> list[Any]:
    """What `@overload` has registered to stand for a function in compiled code."""
    kinds = _registered(len(builtin_registry.globals)).get(id(function), ())
    return [
        getattr(t, "_overload_func", t) for kind in kinds for t in getattr(kind, "templates", ())
    ]


def numpy_cpu_features() -> dict[str, bool]:
    """Without them, Arm's dot products go unused. numpy 1.26.0 has only the second place."""
    for package in ("_core", "core"):
        try:
            return dict(import_module(f"numpy.{package}._multiarray_umath").__cpu_features__)
        except (ImportError, AttributeError):
            continue
    return {}


def numbas_thread_count() -> list[int]:
    """The addresses of the C functions that get and set it, in Numba's started layer. Its own
    wrappers cannot be cached. Without them, all its threads wake, and the spare ones do nothing.
    """
    layer = import_module("numba.np.ufunc.parallel")
    found: list[Any] = [getattr(layer, f"_{verb}_num_threads", None) for verb in ("get", "set")]
    return [ctypes.cast(f, ctypes.c_void_p).value or 0 for f in found] if all(found) else [0, 0]
