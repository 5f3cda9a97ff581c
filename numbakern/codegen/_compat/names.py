"""The names without which nothing compiles. A missing one is an ImportError with the remedy."""

import numba

try:
    from numba.core import cgutils, codegen, compiler, serialize
    from numba.core.caching import NullCache
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.cpu_options import ParallelOptions
    from numba.core.extending import _Intrinsic as Intrinsic
    from numba.core.registry import cpu_target
    from numba.core.typing.templates import (
        AbstractTemplate,
        builtin_registry,
        infer_global,
        signature,
    )

    Library, Codegen = codegen.AOTCodeLibrary, codegen.AOTCPUCodegen
    Flags, compile_extra = compiler.Flags, compiler.compile_extra
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"numbakern cannot use numba {numba.__version__} ({error}); upgrade numbakern, or run: "
        "pip install 'numba<0.69'"
    ) from error

__all__ = [
    "AbstractTemplate",
    "Codegen",
    "Flags",
    "Intrinsic",
    "Library",
    "NullCache",
    "ParallelOptions",
    "builtin_registry",
    "cgutils",
    "codegen",
    "compile_extra",
    "compiler",
    "cpu_target",
    "global_compiler_lock",
    "infer_global",
    "serialize",
    "signature",
]
