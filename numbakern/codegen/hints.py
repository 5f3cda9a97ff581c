"""What kernels write in their signatures. Values of these types exist only in generated code."""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numba import types

from .formats import DYNAMIC, FLOAT32, FLOAT64, INT8, INT64


class Vector:
    """Numbers that are computed on together, or a tile of such. Scalars spread over the lanes."""

    if TYPE_CHECKING:

        def __add__(self, other: "Vector | float", /) -> "Vector": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__
        __eq__ = __ne__ = __add__  # type: ignore[assignment]


class Pointer:
    """The address of numbers or records, or a tile of such. It moves by whole elements."""

    if TYPE_CHECKING:

        def __add__(self, count: int, /) -> "Pointer": ...
        def __sub__(self, count: int, /) -> "Pointer": ...
        def __getitem__(self, index: int, /) -> Any: ...
        def __setitem__(self, index: int, value: Any, /) -> None: ...


# A record's field is a Pointer in a kernel, and an address in the Python that fills it.
Bytes = Annotated[Any, INT8]
Integers = Annotated[Any, INT64]
Singles = Annotated[Any, FLOAT32]
Doubles = Annotated[Any, FLOAT64]
Floats = Annotated[
    Any, DYNAMIC
]  # filled with a `Typed`: an address, and the format that lies there

# These are flat numpy arrays on both sides.
View = Annotated[np.ndarray, types.int8[::1]]  # the bytes in which a tensor lies
Table = Annotated[np.ndarray, types.int64[::1]]  # integers, or what `table` made of some records
