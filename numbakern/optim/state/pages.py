"""Large pages for large state.

With 4 KB pages, each row of a sparse update waits longer for its address than for its bytes.
"""

import ctypes
import mmap

from torch import Tensor

from ...runtime.tensors import is_plain

_LARGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only


def on_large_pages(empty: Tensor) -> Tensor:
    """Ask for them, for a new tensor that has not been written. A refusal costs only speed."""
    if _ADVICE is not None and is_plain(empty) and empty.nbytes >= 2 * _LARGE_PAGE:
        start = empty.data_ptr() + -empty.data_ptr() % _LARGE_PAGE
        size = (empty.data_ptr() + empty.nbytes - start) // _LARGE_PAGE * _LARGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _ADVICE)
    return empty
