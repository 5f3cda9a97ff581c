"""Every name of Numba and numpy that we use and that they do not promise to keep.

Nothing compiles without the first group, so a missing one is an ImportError that names the remedy.
The others only cost speed.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numba

try:
    from numba.core import cgutils, codegen, compiler, serialize
    from numba.core.caching import NullCache
    from numba.core.compiler_lock import global_compiler_lock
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


class _UnoptimisedLibrary(_Library):  # type: ignore[misc, valid-type]
    def _optimize_functions(self, module: Any) -> None:
        """Left to our own pipeline."""

    def _optimize_final_module(self) -> None:
        """Left to our own pipeline."""


@cache
def _codegen() -> Any:
    return _Codegen("numbakern")


def new_library(name: str) -> Any:
    return _UnoptimisedLibrary(_codegen(), name)


def target_context() -> Any:
    return cpu_target.target_context


@contextmanager
def compiling() -> Iterator[None]:
    """Hold Numba's lock, and overrule NUMBA_DISABLE_JIT: a kernel cannot run as plain Python."""
    with global_compiler_lock:
        numba.config.reload_config()  # now, or the compiler would do it and undo the next line
        before, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = before


def lower(function: Callable[..., Any], arguments: tuple[Any, ...], is_inline: bool) -> Any:
    """Numba's typing and lowering of a function, with no machine code made."""
    flags = _Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites, flags.forceinline, flags.fastmath = True, is_inline, False
    flags.error_model = "numpy"  # no test for zero before each division
    contexts, library = (cpu_target.typing_context, target_context()), new_library("body")
    return _compile(*contexts, function, arguments, None, flags, {}, library)


def redirect_cache(
    dispatcher: Any, read: Callable[[str], bytes | None], write: Callable[[str, bytes], None]
) -> None:
    """Keep an `@njit` function's machine code through `read` and `write`, by a name for each
    signature. If Numba no longer asks this object, each process compiles for itself.
    """

    def name(signature: Any) -> str:
        return repr((signature, target_context().codegen().magic_tuple()))

    class Cache(NullCache):
        def load_overload(self, signature: Any, context: Any) -> Any:
            context.refresh()
            if (saved := read(name(signature))) is None:
                return None
            return compiler.CompileResult._rebuild(context, *pickle.loads(saved))

        def save_overload(self, signature: Any, result: Any) -> None:
            if not result.library.has_dynamic_globals:
                write(name(signature), serialize.dumps(result._reduce()))

    if all(hasattr(compiler.CompileResult, method) for method in ("_reduce", "_rebuild")):
        dispatcher._cache = Cache()


def overloads_of(function: Any) -> list[Any]:
    """What `@overload` has registered to stand for a function in compiled code."""
    kinds = [kind for value, kind in builtin_registry.globals if value is function]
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
