"""`QuantizedWeight`: a weight in any format, as the float tensor that it stands for."""

import warnings
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from . import _compat
from .formats import INT8
from .formats.record import Apart
from .linear_op import linear, linear_backward
from .read_only import like_base, read_only, refuse_numpy, refuse_write
from .rows_op import rows
from .stored import Stored, check_stored, format_named
from .tensor_products import PRODUCTS
from .tensor_views import VIEWS
from .weights import is_int8

aten = torch.ops.aten
BECOMES_FLOAT = "a quantised weight that is to be trained becomes float"
_ORDERS = ("row_order", "column_order")
_OPTIONAL = (*_ORDERS, "unrounded")  # tensors beside the codes and scales
_DEFAULTS = {"is_transposed": False, "is_writable": False, **dict.fromkeys(_OPTIONAL)}


class _BytesEach(float):
    """An average size, whose product with a count is a whole number of bytes."""

    def __mul__(self, count: Any) -> Any:
        return round(float(self) * count) if isinstance(count, int) else float(self) * count

    __rmul__ = __mul__


def _in_place_of_one(value: Tensor) -> Tensor:
    """accelerate replaces a parameter by calling its class, as it would call `Parameter`."""
    if not isinstance(value, QuantizedWeight) and not value.is_meta:
        raise TypeError(
            "a plain tensor cannot be put in the place of a quantised weight. With accelerate, "
            "load without a device_map, pass no preload_module_classes, and keep a tied embedding "
            'on "cpu"'
        )
    return torch.nn.Parameter(value, requires_grad=False)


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
    is_writable: bool  # our own int8, whose codes and scales a layer hands out as plain tensors
    unrounded: Tensor | None  # the floats that a checkpoint kept beside the codes, for look-ups
    codes0: Tensor
    scales0: Tensor | None
    on_unfreeze: Callable[[], None] | None = None  # its layer's answer, if it is asked to train

    @staticmethod
    def __new__(
        cls,
        format: str | Tensor,
        codes: Tensor | Sequence[Tensor] | None = None,
        scales: Tensor | Sequence[Tensor] | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        activation_dtype: torch.dtype | None = None,
        row_order: Tensor | None = None,
        column_order: Tensor | None = None,
        requires_grad: bool = False,
    ) -> Any:
        if isinstance(format, Tensor):
            return _in_place_of_one(format)
        if codes is None or requires_grad:
            raise TypeError("a QuantizedWeight takes a format and its codes, and is frozen")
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
        return cls._of(
            stored, dtype, activation_dtype, row_order=row_order, column_order=column_order
        )

    def __init__(self, *_: Any, **__: Any) -> None:
        """`__new__` has done it."""

    @classmethod
    def _of(
        cls, stored: Stored, dtype: torch.dtype, activation_dtype: Any, **fields: Any
    ) -> "QuantizedWeight":
        (*experts, n, k), fields = stored.shape, _DEFAULTS | fields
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
        cls,
        codes: Tensor,
        scales: Tensor,
        dtype: torch.dtype = torch.float32,
        activation_dtype: torch.dtype | None = None,
    ) -> "QuantizedWeight":
        """Of writable tensors, which are checked only when they are used."""
        stored = Stored(INT8, (codes,), (scales,))
        return cls._of(stored, dtype, activation_dtype, is_writable=True)

    def with_int8(self, codes: Tensor, scales: Tensor) -> "QuantizedWeight":
        """The same settings, around other values."""
        is_same = codes is self.codes0 and scales is self.scales0
        others = {} if is_same else dict.fromkeys(_OPTIONAL)
        return self.replace(stored=Stored(INT8, (codes,), (scales,)), **others)

    def parts(self) -> dict[str, Tensor]:
        """The tensors that it is read from, by attribute. They may be views of a read-only map."""
        names = [f"{n}{i}" for n in ("codes", "scales") for i in range(len(self.stored.codes))]
        return {name: t for name in (*names, *_OPTIONAL) if (t := getattr(self, name)) is not None}

    def _fields(self) -> dict[str, Any]:
        names = ("stored", "dtype", "activation_dtype", *_DEFAULTS)
        return {name: getattr(self, name) for name in names}

    def replace(self, **changes: Any) -> "QuantizedWeight":
        """The same memory, with another `dtype` or `activation_dtype`."""
        return self._of(**self._fields() | changes)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """With `change` applied to its codes and its scales."""
        codes, scales = (
            tuple(None if part is None else change(part) for part in parts)
            for parts in (self.stored.codes, self.stored.scales)
        )
        return self.replace(stored=Stored(self.stored.format, codes, scales))  # type: ignore[arg-type]

    def copied(self) -> "QuantizedWeight":
        """The same weight in compact memory of its own."""
        return self.mapped(lambda part: part.clone(memory_format=torch.contiguous_format))

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts().values())

    nbytes = stored_bytes

    def element_size(self) -> Any:
        """The bytes that it holds for each weight, from which libraries work out a model's size."""
        return _BytesEach(self.stored_bytes / max(prod(self.stored.shape), 1))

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
            and self.unrounded is None
            and bool(n and k)
            and not (n.start % self.granule[0] or k.start % self.granule[1])
            and not k.stop % self.stored.format.block
            and k.step == 1
            and (n.step == 1 or (n.step > 1 and self.granule[0] == 1))
        )

    def _expert(self, number: int) -> "QuantizedWeight":
        if len(self.stored.codes) == 1:
            return self.mapped(lambda part: part[number])
        format, codes, scales, _ = self.stored
        return self.replace(stored=Stored(format, (codes[number],), (scales[number],)))

    def _rows(self, ids: Tensor) -> Tensor:
        """Of the matrix as it is before any transposing."""
        if self.unrounded is not None:
            return functional.embedding(ids, self.unrounded).to(self.dtype)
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

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.stored.format}, shape={list(self.shape)}, dtype={self.dtype})"
        )

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def data_ptr(self) -> int:
        """Libraries tell ties by it. It is negative, since there are no floats to read there."""
        return -self.codes0.data_ptr()

    def storage(self) -> NoReturn:
        """safetensors and accelerate ask for it before they write a file."""
        raise RuntimeError(
            f"{self!r} has no storage of floats, so safetensors cannot hold it; call the model's "
            "save_pretrained, or pass safe_serialization=False to accelerate"
        )

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse_numpy()

    def become(self, other: Tensor, trains: bool = False) -> None:
        """Turn into `other` in place, so that every module and optimizer that holds it follows."""
        new = torch.nn.Parameter(other, trains)
        if isinstance(new, QuantizedWeight):
            new.__dict__ = vars(self) | vars(new)  # with its layer's and other libraries' marks
        _compat.swap(self, new)

    def _set_data(self, values: Tensor) -> None:
        """Only another dtype is taken, which is how some code casts a model."""
        if getattr(values, "stored", None) is not self.stored or values.shape != self.shape:
            refuse_write("assigning to .data")
        if isinstance(self, torch.nn.Parameter):
            self.become(self.replace(dtype=values.dtype))

    def requires_grad_(self, mode: bool = True) -> Any:
        """A parameter turns float, unless its layer has another answer. A view stays frozen."""
        if mode and self.on_unfreeze:
            self.on_unfreeze()
        elif mode and isinstance(self, torch.nn.Parameter):
            warnings.warn(BECOMES_FLOAT, stacklevel=2)
            self.become(self.dequantize().contiguous(), trains=True)
        return self

    data = property(lambda self: self.detach(), _set_data)
    requires_grad = property(lambda _: False, requires_grad_)

    def share_memory_(self) -> "QuantizedWeight":
        """Nothing writes to it, so a forked process shares it as it is."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Shares codes that nothing can change, so a copy of a mapped model takes no memory."""
        weight = self.copied() if self.is_writable else self.replace()
        return torch.nn.Parameter(weight, False) if isinstance(self, torch.nn.Parameter) else weight

    def __reduce_ex__(self, _: Any) -> Any:
        fields = self.copied()._fields()  # or each view would bring its whole file
        format, *tensors = fields.pop("stored")
        return _rebuild, (format.name, tensors, fields, isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        settings = self.stored.format.name, self.dtype, self.activation_dtype
        return list(self.parts()), (*settings, self.is_transposed, self.is_writable)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], settings: Any, *_: Any) -> Tensor:
        format, dtype, activation_dtype, is_transposed, is_writable = settings
        count = sum(name.startswith("codes") for name in inner)
        tensors = (tuple(inner.get(f"{n}{i}") for i in range(count)) for n in ("codes", "scales"))
        flags = {"is_transposed": is_transposed, "is_writable": is_writable}
        optional = {name: inner.get(name) for name in _OPTIONAL}
        stored = Stored(format_named(format), *tensors)  # type: ignore[arg-type]
        return QuantizedWeight._of(stored, dtype, activation_dtype, **flags, **optional)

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
        if func is aten.copy_.default and _are_same(*args[:2]):  # a state dict, or a broadcast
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
    if not isinstance(first, QuantizedWeight) or not isinstance(second, Tensor):
        return False
    if not isinstance(second, QuantizedWeight):
        return first.dtype == second.dtype and torch.equal(first.dequantize(), second)
    outlines = [(w.stored.format, w.is_transposed, [*w.parts()]) for w in (first, second)]
    return outlines[0] == outlines[1] and all(
        a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))
        for a, b in zip(first.parts().values(), second.parts().values(), strict=True)
    )


def _rebuild(format: str, tensors: Any, fields: dict[str, Any], is_parameter: bool) -> Tensor:
    """Through the constructor's checks, since `torch.load` trusts it with any file."""
    rest = {name: fields.pop(name) for name in (fields.keys() & _DEFAULTS.keys()) - {*_ORDERS}}
    weight = QuantizedWeight(format, *tensors[:2], **fields).replace(**rest)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([_rebuild])
