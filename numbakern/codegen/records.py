"""Records: named tuples that Python packs into memory and that kernels read back.

A field is an `int`, a `bool`, a `float`, a pointer, a flat array, a tuple or another record, as
its annotation says. All are made of eight-byte words, so there is no padding to agree on.
"""

import operator
import struct
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
from numba import types

from ._compat.facts import ARRAY_WORDS, array_words
from ._compat.names import cgutils
from .datatypes import ADDRESS, PointerTo
from .formats import ABSENT, DYNAMIC, DYNAMIC_FORMATS, Format


class Typed(NamedTuple):
    """What fills a `Floats` field. The default is null: it reads as zeros, and ignores writes."""

    address: Any = 0
    format: Format = ABSENT


_SCALARS = {int: types.int64, bool: types.int64, float: types.float64}
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


def field_type(annotation: Any) -> types.Type:
    if get_origin(annotation) is Annotated:
        if isinstance(to := annotation.__metadata__[0], types.Array):
            return to
        return PointerTo(to if isinstance(to, types.Type) else record_type(to))
    if get_origin(annotation) is tuple:
        return types.Tuple(list(map(field_type, get_args(annotation))))
    return _SCALARS.get(annotation) or record_type(annotation)


@cache
def record_type(record: Any) -> types.BaseTuple:
    hints = get_type_hints(record, include_extras=True) if hasattr(record, "_fields") else {}
    if not hints:
        raise TypeError(
            f"{record!r} cannot be in a record; use int, bool, float, a pointer or a NamedTuple"
        )
    return types.BaseTuple.from_types([field_type(hints[name]) for name in record._fields], record)


def _as_field(context: Any, builder: Any, value: Any, have: types.Type, want: types.Type) -> Any:
    if have == want:
        return value
    if isinstance(want, types.BaseTuple):
        return as_declared(context, builder, value, have)
    if isinstance(want, PointerTo) and isinstance(have, types.Integer):
        return cgutils.pack_array(builder, [builder.inttoptr(value, ADDRESS)])
    return context.cast(builder, value, have, want)


def as_declared(context: Any, builder: Any, record: Any, kind: types.BaseTuple) -> Any:
    """Convert a record that a kernel built, field by field, to the types that its class names."""
    declared = record_type(kind.instance_class)
    fields = [
        _as_field(context, builder, builder.extract_value(record, index), have, want)
        for index, (have, want) in enumerate(zip(kind, declared, strict=True))
    ]
    return context.make_tuple(builder, declared, fields)


def size_of(kind: types.Type) -> int:
    if isinstance(kind, types.BaseTuple):
        return sum(map(size_of, kind))
    if isinstance(kind, types.Array):
        return 8 * ARRAY_WORDS
    return 16 if kind == PointerTo(DYNAMIC) else 8


def words_in(record: Any) -> int:
    return size_of(record_type(record)) // 8


def _integer(value: Any) -> tuple[int]:
    return (value if isinstance(value, int) else operator.index(value),)  # a subclass stays one


def _float(value: Any) -> tuple[int]:
    return _WORD.unpack(_DOUBLE.pack(value))


def _typed(value: Typed) -> tuple[int, int]:
    return *_integer(value.address), DYNAMIC_FORMATS.index(value.format)


def _packer(kind: types.Type) -> Callable[[Any], Any]:
    if isinstance(kind, types.BaseNamedTuple):
        return packer(kind.instance_class)
    if isinstance(kind, types.BaseTuple):
        packers = list(map(_packer, kind))
        return lambda parts: [w for pack, p in zip(packers, parts, strict=True) for w in pack(p)]
    if isinstance(kind, types.Array):
        return array_words
    return {types.float64: _float, PointerTo(DYNAMIC): _typed}.get(kind, _integer)


@cache
def packer(record: Any) -> Callable[[Any], list[Any]]:
    """A function that gives the words of `record` from any object with its fields, by name."""
    fields = list(zip(record._fields, map(_packer, record_type(record)), strict=True))

    def pack(values: Any) -> list[Any]:
        words: list[Any] = []
        for name, pack_field in fields:
            try:
                words += pack_field(getattr(values, name))
            except (TypeError, AttributeError, struct.error) as error:
                raise TypeError(
                    f"{record.__name__}.{name} cannot be {getattr(values, name, 'missing')!r} "
                    f"({error}); give it the type that the record declares"
                ) from None
        return words

    return pack


def table(*records: Any) -> np.ndarray:
    """Records end to end, as int64. The caller keeps alive any arrays that they hold."""
    return np.array([word for one in records for word in packer(one.__class__)(one)], np.int64)
