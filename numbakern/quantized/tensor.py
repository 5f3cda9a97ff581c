"""`QuantizedWeight`: a weight in any format, as the float tensor that it stands for."""

import warnings
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import _compat
from .formats import INT8
from .formats.record import Apart
from .linear_op import linear, linear_backward
from .read_only import like_base, read_only, refuse_write
from .rows_op import rows
from .stored import Stored, check_stored, format_named
from .tensor_products import PRODUCTS
from .tensor_views import VIEWS
from .weights import is_int8

aten = torch.ops.aten
_ORDERS = ("row_order", "column_order")


def _parts(tensors: Tensor | Sequence[Tensor] | None) -> tuple[Any, ...]:
    return (tensors,) if tensors is None or isinstance(tensors, Tensor) else tuple(tensors)


class QuantizedWeight(Tensor):
    """A frozen matrix [N, K], or a stack of experts [E, N, K], that is read where it lies.

    `linear`, `matmul`, `mm`, `addmm`, `einsum`, look-ups and slices of rows, `.T` and `.to(dtype)`
    do not expand it. Anything else works on a temporary float copy, and a write raises
    RuntimeError. As a layer's weight, it becomes a float parameter if it is to be trained.

    Args:
        format: a name in `WEIGHT_FORMATS`.
        codes: the stored rows, [N, stored] or [E, N, stored], or one [N, stored] for each expert.
        scales: likewise, for a format that keeps them apart.
        activation_dtype: `torch.int8` or `torch.int16`. None is 8 bits, except for "int8".
        row_order, column_order: of a matrix, which is `stored[row_order][:, column_order]`.

    >>> codes = torch.tensor([[0, 60] + [0x9A] * 16], dtype=torch.uint8)  # 1.0, then 10 and 9
    >>> functional.linear(torch.ones(32), QuantizedWeight("Q4_0", codes))
    tensor([48.])
    """

    stored: Stored
    activation_dtype: torch.dtype | None
    row_order: Tensor | None
    column_order: Tensor | None
    is_transposed: bool

    @staticmethod
    def __new__(
        cls,
        format: str,
        codes: Tensor | Sequence[Tensor],
        scales: Tensor | Sequence[Tensor] | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        activation_dtype: torch.dtype | None = None,
        row_order: Tensor | None = None,
        column_order: Tensor | None = None,
    ) -> Any:
        parts = _parts(codes)
        stored = Stored(
            format_named(format), parts, _parts(scales) * (len(parts) if scales is None else 1)
        )
        if len(shape := stored.shape) not in (2, 3):
            raise ValueError(f"codes stand for shape {list(shape)}; give a matrix or a stack")
        check_stored(("codes", "scales", ""), stored, shape)
        is_int8(activation_dtype)
        for name, order, size in zip(_ORDERS, (row_order, column_order), shape[-2:], strict=True):
            if order is not None and (len(shape) > 2 or order.sort()[0].tolist() != [*range(size)]):
                raise ValueError(f"{name} must hold 0 to {size - 1} once each, and is for a matrix")
        orders = {"row_order": row_order, "column_order": column_order}
        return cls._of(stored, dtype, activation_dtype, is_transposed=False, **orders)

    def __init__(self, *_: Any, **__: Any) -> None:
        """`__new__` has done it."""

    @classmethod
    def _of(
        cls, stored: Stored, dtype: torch.dtype, activation_dtype: Any, **fields: Any
    ) -> "QuantizedWeight":
        *experts, n, k = stored.shape
        sizes, strides = ((k, n), (1, k)) if fields["is_transposed"] else ((n, k), (k, 1))
        self = _compat.wrapper(
            cls,
            (*experts, *sizes),
            (n * k,) * len(experts) + strides,
            dtype,
            stored.codes[0].device,
        )
        vars(self).update(fields, stored=stored, activation_dtype=activation_dtype)
        # The compiler finds inner tensors by attribute.
        for name in ("codes", "scales"):
            vars(self).update({f"{name}{i}": part for i, part in enumerate(getattr(stored, name))})
        return self

    @classmethod
    def of_int8(
        cls, codes: Tensor, scales: Tensor, dtype: torch.dtype, activation_dtype: Any
    ) -> "QuantizedWeight":
        """Of a layer's buffers, which are checked only when they are used."""
        stored, orders = Stored(INT8, (codes,), (scales,)), dict.fromkeys(_ORDERS)
        return cls._of(stored, dtype, activation_dtype, is_transposed=False, **orders)

    def parts(self) -> dict[str, Tensor]:
        """The tensors that it is read from, by attribute. They may be views of a read-only map."""
        names = [f"{n}{i}" for n in ("codes", "scales") for i in range(len(self.stored.codes))]
        return {name: t for name in (*names, *_ORDERS) if (t := getattr(self, name)) is not None}

    def _fields(self) -> dict[str, Any]:
        names = ("stored", "dtype", "activation_dtype", "is_transposed", *_ORDERS)
        return {name: getattr(self, name) for name in names}

    def replace(self, **changes: Any) -> "QuantizedWeight":
        """The same memory, with another `dtype` or `activation_dtype`."""
        return self._of(**self._fields() | changes)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        codes, scales = (
            tuple(None if part is None else change(part) for part in parts)
            for parts in (self.stored.codes, self.stored.scales)
        )
        return self.replace(stored=Stored(self.stored.format, codes, scales))  # type: ignore[arg-type]

    def copied(self) -> "QuantizedWeight":
        """The same weight in compact memory of its own."""
        return self._mapped(lambda part: part.clone(memory_format=torch.contiguous_format))

    @property
    def stored_bytes(self) -> int:
        return sum(t.nbytes for t in (*self.stored.codes, *self.stored.scales) if t is not None)

    @property
    def granule(self) -> tuple[int, int]:
        """The multiples of rows and channels at which it can be cut."""
        format = self.stored.format
        apart = format.scale if isinstance(format.scale, Apart) else Apart()
        return apart.rows, max(format.block, apart.channels)

    def cut(self, rows: slice = slice(None), channels: slice = slice(None)) -> "QuantizedWeight":
        """A view of some stored rows and channels. It starts at a multiple of `granule`."""
        format, codes, scales, _ = self.stored
        n, k = (
            range(size)[part]
            for size, part in zip(self.stored.shape[-2:], (rows, channels), strict=True)
        )
        if not self._can_cut(n, k):
            raise ValueError(f"{format} is cut at multiples of {self.granule}, in its stored order")
        kept = slice(n.start, n.stop, n.step)
        codes = tuple(c[..., kept, format.stored(k.start) : format.stored(k.stop)] for c in codes)
        if isinstance(apart := format.scale, Apart):
            index: list[Any] = [slice(n.start // apart.rows, -(-n.stop // apart.rows), n.step)]
            if apart.channels:
                index.append(slice(k.start // apart.channels, -(-k.stop // apart.channels)))
            parts = (s[(..., *index)] for s in scales if s is not None)
            scales = tuple(s if s.stride(-1) == 1 else s.contiguous() for s in parts)
        return self.replace(stored=Stored(format, codes, scales))

    def _can_cut(self, n: range, k: range) -> bool:
        return (
            self.row_order is None
            and self.column_order is None
            and bool(n and k)
            and not (n.start % self.granule[0] or k.start % self.granule[1])
            and not k.stop % self.stored.format.block
            and k.step == 1
            and (n.step == 1 or (n.step > 1 and self.granule[0] == 1))
        )

    def _expert(self, number: int) -> "QuantizedWeight":
        if len(self.stored.codes) == 1:
            return self._mapped(lambda part: part[number])
        format, codes, scales, _ = self.stored
        return self.replace(stored=Stored(format, (codes[number],), (scales[number],)))

    def _rows(self, ids: Tensor) -> Tensor:
        """Of the matrix as it is before any transposing."""
        if self.row_order is not None:
            ids = functional.embedding(ids, self.row_order[:, None])[..., 0]
        dtype = torch.float32 if self.dtype is torch.float64 else self.dtype
        found = rows(ids, self.codes0, self.scales0, self.stored.format.name, dtype).to(self.dtype)
        return found if self.column_order is None else found[..., self.column_order]

    def dequantize(self) -> Tensor:
        """The float tensor, in memory of its own."""
        if len(self.stored.codes) > 1:
            return torch.stack([self._expert(e).dequantize() for e in range(len(self))])
        shape = self.stored.shape[:-1]
        whole = self._rows(torch.arange(prod(shape), device=self.device).view(shape))
        return whole.mT if self.is_transposed else whole

    def _times(self, x: Tensor, bias: Tensor | None, by_rows: bool) -> Tensor:
        """x @ W.T + bias if `by_rows`, and otherwise x @ W + bias, for W before any transposing."""
        format, orders = self.stored.format, (self.column_order, self.row_order)
        before, after = orders if by_rows else orders[::-1]
        if before is not None:
            x = torch.empty_like(x).index_copy(-1, before, x)
        if not by_rows:
            y = linear_backward(x, self.codes0, self.scales0, format.name)
        else:
            int8 = is_int8(self.activation_dtype, default=format is not INT8)
            inner, bias = (bias, None) if after is None else (None, bias)
            y = linear(x, self.codes0, self.scales0, inner, int8, format.name)
        y = y if after is None else y.index_select(-1, after)
        return y if bias is None else y + bias.to(y.dtype)

    codes0: Tensor
    scales0: Tensor | None
    on_thaw: Callable[[Any], None] | None = None  # gives its float form to the layer that made it

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.stored.format}, shape={list(self.shape)}, dtype={self.dtype})"
        )

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def _become(self, other: Tensor, trains: bool) -> None:
        torch.utils.swap_tensors(self, torch.nn.Parameter(other, trains))

    def _set_data(self, values: Tensor) -> None:
        """Only another dtype is taken, which is how some code casts a model."""
        if getattr(values, "stored", None) is not self.stored or values.shape != self.shape:
            refuse_write("assigning to .data")
        if isinstance(self, torch.nn.Parameter):
            self._become(self.replace(dtype=values.dtype), trains=False)

    def requires_grad_(self, mode: bool = True) -> Any:
        """A layer's weight turns into a float parameter. Any other stays frozen."""
        if mode and ((on_thaw := self.on_thaw) or isinstance(self, torch.nn.Parameter)):
            warnings.warn("a quantised weight that is to be trained becomes float", stacklevel=2)
            self._become(self.dequantize().contiguous(), trains=True)
            if on_thaw:
                on_thaw(self)
        return self

    data = property(lambda self: self.detach(), _set_data)
    requires_grad = property(lambda _: False, requires_grad_)

    def share_memory_(self) -> "QuantizedWeight":
        """Nothing writes to it, so a forked process shares it as it is."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Shares the codes, so that a copy of a mapped model takes no memory."""
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(self.detach(), False) if is_parameter else self.replace()

    def __reduce_ex__(self, _: Any) -> Any:
        fields = self.copied()._fields()  # or each view would bring its whole file
        format, *tensors = fields.pop("stored")
        return _rebuild, (format.name, tensors, fields, isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        settings = self.stored.format.name, self.dtype, self.activation_dtype, self.is_transposed
        return list(self.parts()), settings

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], settings: Any, *_: Any) -> Tensor:
        format, dtype, activation_dtype, is_transposed = settings
        count = sum(name.startswith("codes") for name in inner)
        tensors = (tuple(inner.get(f"{n}{i}") for i in range(count)) for n in ("codes", "scales"))
        orders = {name: inner.get(name) for name in _ORDERS}
        stored = Stored(format_named(format), *tensors)  # type: ignore[arg-type]
        return QuantizedWeight._of(
            stored, dtype, activation_dtype, is_transposed=is_transposed, **orders
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Products are taken here, above autograd, which so records our operators."""
        if func in PRODUCTS and (result := PRODUCTS[func](*args, **kwargs or {})) is not None:
            return result
        with _compat.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.copy_.default and _are_same(*args[:2]):  # loading its own state dict
            return args[0]
        if any(isinstance(value, cls) for value in _compat.written_by(func, args, kwargs)):
            refuse_write(func)
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # inference mode hands over `to`, `.T` and their like whole
        with like_base(func, args):
            if func in VIEWS and (result := VIEWS[func](*args, **kwargs)) is not None:
                return result
            args, kwargs = _compat.tree_map_only(cls, cls.dequantize, (args, kwargs))
            result = func(*args, **kwargs)
            return _compat.tree_map_only(Tensor, read_only, result) if func.is_view else result


def _are_same(first: Any, second: Any) -> bool:
    if not isinstance(first, QuantizedWeight) or not isinstance(second, QuantizedWeight):
        return False
    outlines = [(w.stored.format, w.is_transposed, [*w.parts()]) for w in (first, second)]
    return outlines[0] == outlines[1] and all(
        a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))
        for a, b in zip(first.parts().values(), second.parts().values(), strict=True)
    )


def _rebuild(format: str, tensors: Any, fields: dict[str, Any], is_parameter: bool) -> Tensor:
    """Through the constructor's checks, since `torch.load` trusts it with any file."""
    is_transposed = fields.pop("is_transposed")
    weight = QuantizedWeight(format, *tensors[:2], **fields).replace(is_transposed=is_transposed)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([_rebuild])
