"""Numba's typing and lowering, less the work that our code has no use for."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import numba.extending

from .names import (
    Codegen,
    Flags,
    Intrinsic,
    Library,
    compile_extra,
    compiler,
    cpu_target,
    global_compiler_lock,
)

# Our code has no use for these passes, which would only add to the time to compile it.
_UNUSED_PASSES = {
    *("with_lifting", "inline_closure_likes", "make_function_op_code_to_jit_function"),
    *("inline_inlinables", "find_literally", "literal_unroll", "LiteralPropagation"),
    *("pre_parfor_pass", "parfor_fusion_pass", "parfor_prelowering_pass"),
    *("nopython_supported_feature_validation", "annotate_types", "dump_parfor_diagnostics"),
}


class _UnoptimisedLibrary(Library):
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
    return Codegen("numbakern")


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
        return _remembering(kind) if is_operator or isinstance(value, Intrinsic) else kind


stand_ins: dict[Any, Any] = {}  # what our code means by a built-in function
_outcomes: dict[Any, Any] = {}
_remembering, _typing = cache(lambda kind: _Remembering(kind.templates)), _Typing()


class Pipeline(compiler.CompilerBase):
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
    flags = Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites, flags.forceinline, flags.fastmath = True, is_inline, False
    flags.error_model = "numpy"  # no test for zero before each division
    contexts, library = (cpu_target.typing_context, target_context()), new_library("body")
    return compile_extra(*contexts, function, arguments, None, flags, {}, library, Pipeline)
