"""`QuantizedWeight`: a weight in any format, as the float tensor that it stands for."""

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
from .weights import is_int8

aten = torch.ops.aten
_ORDERS = ("row_order", "column_order")


def _parts(tensors: Tensor | Sequence[Tensor] | None) -> tuple[Any, ...]:
    return (tensors,) if tensors is None or isinstance(tensors, Tensor) else tuple(tensors)


class QuantizedWeight(Tensor):
    """A frozen matrix [N, K], or a stack of experts [E, N, K], that is read where it lies.

    `linear`, `matmul`, `embedding`, slices of rows, `.T` and `.to(dtype)` do not expand it.
    Anything else works on a temporary float copy, and a write raises RuntimeError.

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
    data = property(lambda self: self.detach(), refuse_write)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.stored.format}, shape={list(self.shape)}, dtype={self.dtype})"
        )

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def requires_grad_(self, mode: bool = True) -> "QuantizedWeight":
        """It stays frozen when its model is thawed, as a layer's codes do."""
        return self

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
        if func in _PRODUCTS:
            given = (*args, *(kwargs or {}).values()) if torch.is_grad_enabled() else ()
            if any(isinstance(value, cls) and value.requires_grad for value in given):
                raise RuntimeError(
                    "a quantised weight has requires_grad set, but cannot be trained; leave it "
                    "frozen, or dequantize() its model first"
                )
            if (result := _PRODUCTS[func](*args, **kwargs or {})) is not None:
                return result
        with _compat.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.copy_.default and _are_same(*args[:2]):  # loading its own state dict
            return args[0]
        if any(isinstance(value, cls) for value in _compat.written_by(func, args, kwargs)):
            refuse_write()
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # inference mode hands over `to`, `.T` and their like whole
        with like_base(func, args):
            if func in _VIEWS and (result := _VIEWS[func](*args, **kwargs)) is not None:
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
    weight = QuantizedWeight._of(Stored(format_named(format), *tensors), **fields)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def _is_product(x: Any, weight: Any) -> bool:
    return (
        isinstance(weight, QuantizedWeight)
        and len(weight.stored.codes) == 1
        and weight.codes0.dim() == 2
        and not isinstance(x, QuantizedWeight)
        and isinstance(x, Tensor)
        and x.dtype is not torch.float64
    )


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return (
        weight._times(input, bias, not weight.is_transposed) if _is_product(input, weight) else None
    )


def _matmul(input: Any, other: Any, **options: Any) -> Tensor | None:
    if options:
        return None
    if _is_product(input, other):
        return other._times(input, None, other.is_transposed)
    if not _is_product(other, input):
        return None
    y = input._times(other.mT if other.dim() > 1 else other, None, not input.is_transposed)
    return y.mT if other.dim() > 1 else y


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Any:
    is_plain = _is_product(input, weight) and not weight.is_transposed and max_norm is None
    return weight._rows(input) if is_plain else None


_PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
}


def _transpose(weight: QuantizedWeight, first: int = -2, second: int = -1) -> Tensor | None:
    is_last_two = {first % weight.dim(), second % weight.dim()} == {
        weight.dim() - 2,
        weight.dim() - 1,
    }
    return weight.replace(is_transposed=not weight.is_transposed) if is_last_two else None


def _permute(weight: QuantizedWeight, dims: list[int]) -> Tensor | None:
    return _transpose(weight) if [d % len(dims) for d in dims] in ([1, 0], [0, 2, 1]) else None


def _slice(
    weight: QuantizedWeight, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    part, whole = slice(start, end, step), range(weight.shape[dim])
    if whole[part] == whole:
        return weight.replace()
    is_rows = dim % weight.dim() - weight.dim() == (-1 if weight.is_transposed else -2)
    can_cut = is_rows and weight._can_cut(whole[part], range(weight.stored.shape[-1]))
    return weight.cut(rows=part) if can_cut else None


def _select(weight: QuantizedWeight, dim: int, index: int) -> Tensor | None:
    if dim % weight.dim() or not -len(weight) <= index < len(weight):
        return None
    if weight.dim() == 3:
        return weight._expert(index)
    ids = torch.tensor(index % len(weight), device=weight.device)
    return None if weight.is_transposed else read_only(weight._rows(ids))


def _convert(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    dtype = dtype or weight.dtype
    is_kept = device in (None, weight.device) and dtype.is_floating_point and dtype.itemsize > 1
    return weight.replace(dtype=dtype) if is_kept else None


_VIEWS: dict[Any, Callable[..., Tensor | None]] = {
    aten.detach.default: QuantizedWeight.replace,
    aten.alias.default: QuantizedWeight.replace,
    aten._to_copy.default: _convert,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
}
