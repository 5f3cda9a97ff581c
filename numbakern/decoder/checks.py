"""Checking a description's shapes, dtypes and layouts, before any kernel sees an address."""

from torch import Tensor

from ..moe.activations import check_activation
from ..moe.experts import check_limits
from ..quantized.formats import FLOAT_FORMATS, INT8
from ..quantized.low_rank import check_low_rank
from ..quantized.stored import Stored, check_rows, check_stored
from ..quantized.tensor import QuantizedWeight
from ..runtime.tensors import FLOAT_DTYPES, check
from .description import Attention, Description, FeedForward, Linear, Mixture, Norm, Turns

MAX_HEAD_DIM = 256  # a block of queries then fits the stack


def stored(layer: Linear) -> Stored:
    if isinstance(layer.weight, QuantizedWeight):
        return layer.weight.stored._replace(bias=layer.bias)
    return Stored(FLOAT_FORMATS[layer.weight.dtype], (layer.weight,), bias=layer.bias)


def row_order(layer: Linear) -> Tensor | None:
    return layer.weight.row_order if isinstance(layer.weight, QuantizedWeight) else None


def _linear(
    name: str, layer: Linear, *shape: int | None, may_reorder: bool = True
) -> tuple[int, ...]:
    """Returns its shape. None stands for any size."""
    weight = layer.weight
    if not isinstance(weight, QuantizedWeight):
        check(f"{name}.weight", weight, FLOAT_DTYPES)
    elif weight.is_transposed or weight.column_order is not None:
        raise ValueError(f"{name}.weight is transposed, or its columns are in another order")
    elif weight.row_order is not None and not may_reorder:
        raise ValueError(f"{name}.weight must have its rows in order")
    if weight.dim() != len(shape) or 0 in weight.shape:
        raise ValueError(
            f"{name}.weight has shape {list(weight.shape)}, but needs {len(shape)} sizes"
        )
    sizes = tuple(wanted or own for wanted, own in zip(shape, weight.shape, strict=True))
    check_stored((f"{name}.weight", f"{name}.scales", f"{name}.bias"), stored(layer), sizes)
    if layer.low_rank:
        check_low_rank(f"{name}.low_rank", layer.low_rank, sizes)
    return sizes


def _norm(name: str, layer: Norm, *widths: int) -> None:
    width = layer.weight.numel() if layer.weight.numel() in widths else widths[0]
    check_rows(f"{name}.weight", layer.weight, FLOAT_DTYPES, (width,))


def _attention(name: str, layer: Attention, dim: int, head_dim: int) -> None:
    queries, keys = (
        _linear(f"{name}.{n}", getattr(layer, n), None, dim)[0] for n in ("query", "key")
    )
    if queries % keys or keys % head_dim:
        raise ValueError(
            f"{name} has {queries} query and {keys} key channels, which are not whole groups of "
            f"heads of {head_dim}, twice the number of frequencies"
        )
    _linear(f"{name}.value", layer.value, keys, dim)
    _linear(f"{name}.out", layer.out, dim, queries)
    for part, width in (("query_norm", queries), ("key_norm", keys)):
        if norm := getattr(layer, part):
            _norm(f"{name}.{part}", norm, head_dim, width)
    if layer.sinks is not None:
        check_rows(f"{name}.sinks", layer.sinks, FLOAT_DTYPES, (queries // head_dim,))
    if layer.window is not None and not (isinstance(layer.window, int) and layer.window > 0):
        raise ValueError(f"{name}.window is {layer.window!r}; use a positive integer, or None")


def _feed_forward(name: str, layer: FeedForward, dim: int, *experts: int) -> int:
    """Returns its inner width."""
    check_activation(layer.activation, layer.limit)
    inner = _linear(f"{name}.gate", layer.gate, *experts, None, dim)[-2]
    _linear(f"{name}.up", layer.up, *experts, inner, dim)
    _linear(f"{name}.down", layer.down, *experts, dim, inner)
    return inner


def _router(name: str, layer: Linear, rows: int | None, dim: int) -> int:
    rows, weights = _linear(name, layer, rows, dim, may_reorder=False)[0], stored(layer)
    if (
        weights.format not in (INT8, *FLOAT_FORMATS.values())
        or not weights.codes[0].is_contiguous()
    ):
        raise ValueError(f"{name}.weight must be contiguous, and float or int8")
    if layer.low_rank:
        raise ValueError(f"{name} takes no low_rank; add that to its weight")
    return rows


def _mixture(name: str, layer: Mixture, dim: int) -> None:
    experts = _router(f"{name}.router", layer.router, None, dim)
    if not 1 <= layer.chosen <= experts:
        raise ValueError(f"{name}.chosen is {layer.chosen}, but there are {experts} experts")
    check_limits(
        experts, _feed_forward(f"{name}.experts", layer.experts, dim, experts), dim, layer.chosen
    )
    if layer.shared:
        _feed_forward(f"{name}.shared", layer.shared, dim)
    if layer.shared_gate:
        _router(f"{name}.shared_gate", layer.shared_gate, 1, dim)


def _rotary(rotary: Tensor | Turns) -> None:
    if not isinstance(rotary, Turns):
        return check_rows("frequencies", rotary, FLOAT_DTYPES, (rotary.numel(),))
    check("frequencies.table", table := rotary.table, FLOAT_DTYPES)
    if table.shape[2:] != (2,) or not table.is_contiguous() or table.is_neg():
        raise ValueError("frequencies.table must be contiguous, and [positions, half a head, 2]")


def check_description(model: Description) -> None:
    _, dim = _linear("embedding", Linear(model.embedding), None, None, may_reorder=False)
    _rotary(model.frequencies)
    if not 0 < model.head_dim <= MAX_HEAD_DIM or model.dtype not in FLOAT_DTYPES:
        raise ValueError(f"heads may be up to {MAX_HEAD_DIM} wide, and dtype one of {FLOAT_DTYPES}")
    for number, (norm, body, _) in enumerate(model.blocks):
        name = f"blocks[{number}]"
        _norm(f"{name}.norm", norm, dim)
        if isinstance(body, Attention):
            _attention(name, body, dim, model.head_dim)
        elif isinstance(body, Mixture):
            _mixture(name, body, dim)
        elif isinstance(body, FeedForward):
            _feed_forward(name, body, dim)
        else:
            raise TypeError(f"{name}.body must be an Attention, a FeedForward or a Mixture")
    _norm("norm", model.norm, dim)
    _linear("head", model.head, None, dim, may_reorder=False)
    if model.head.bias is not None and model.logit_gain != 1:
        raise ValueError("a head with a bias cannot have a logit_gain; multiply both by it instead")
