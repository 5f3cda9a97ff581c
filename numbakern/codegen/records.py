"""Records: named tuples that Python packs into memory and that kernels read back.

Every field is eight bytes, so there is no padding to agree on. A field is an `int`, a `float`,
another record, or a pointer, which Python fills with an address.
"""

import struct
from functools import cache
from typing import Annotated, Any, get_origin

from numba import types

from .datatypes import Pointer
from .formats import FLOAT32, FLOAT64, INT8, INT64, TAGGED

Bytes = Annotated[Any, INT8]
Integers = Annotated[Any, INT64]
Singles = Annotated[Any, FLOAT32]
Doubles = Annotated[Any, FLOAT64]
Floats = Annotated[Any, TAGGED]  # float32, bfloat16, float16 or int8, as its tag says


def field_type(annotation: Any) -> types.Type:
    if get_origin(annotation) is Annotated:
        to = annotation.__metadata__[0]
        return Pointer(to if isinstance(to, types.Type) else record_type(to))
    return {int: types.int64, float: types.float64}.get(annotation) or record_type(annotation)


@cache
def record_type(record: type) -> types.BaseTuple:
    fields = [field_type(annotation) for annotation in record.__annotations__.values()]
    return types.BaseTuple.from_types(fields, record)


def as_declared(context: Any, builder: Any, record: Any, kind: types.BaseTuple) -> Any:
    """Convert a record that a kernel built, field by field, to the types that its class names."""
    declared = record_type(kind.instance_class)
    fields = [
        context.cast(builder, builder.extract_value(record, index), have, want)
        for index, (have, want) in enumerate(zip(kind, declared, strict=True))
    ]
    return context.make_tuple(builder, declared, fields)


def _codes(kind: types.Type) -> str:
    if isinstance(kind, types.BaseTuple):
        return "".join(map(_codes, kind))
    return "d" if kind == types.float64 else "q"


def record_size(kind: types.BaseTuple) -> int:
    return 8 * len(_codes(kind))


def layout(record: type, header: str = "") -> struct.Struct:
    """The memory layout of a record class, after `header` in `struct`'s notation."""
    return struct.Struct(header + _codes(record_type(record)))


def flatten(record: tuple[Any, ...]) -> list[Any]:
    words = []
    for field in record:
        if isinstance(field, tuple):
            words += flatten(field)
        else:
            words.append(field)
    return words
