"""Putting our cache in the place of Numba's."""

import pickle
from collections.abc import Callable
from typing import Any

from .names import NullCache, compiler, serialize

UNCACHEABLE = "numba.dynamic.globals"  # what the names of such addresses start with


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
