"""Letting records into a `prange` that Numba launches itself.

Numba takes apart each tuple that a loop reads from outside. It cannot put a nested one together
again, nor a named one whose constructor it does not see. So records cross in one piece, sealed.
"""

from typing import Any

from numba import types
from numba.extending import lower_cast, make_attribute_wrapper, models, register_model


class Sealed(types.Type):
    def __init__(self, record: types.BaseTuple) -> None:
        self.record = record
        super().__init__(f"sealed {record}")

    @property
    def key(self) -> Any:
        return self.record


@register_model(Sealed)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: Sealed) -> None:
        super().__init__(manager, kind, [("content", kind.record)])


make_attribute_wrapper(Sealed, "content", "content")


@lower_cast(types.BaseTuple, Sealed)
def _seal(context: Any, builder: Any, _record: Any, kind: Sealed, value: Any) -> Any:
    return builder.insert_value(context.get_constant_undef(kind), value, 0)
