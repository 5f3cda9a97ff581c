"""Merging an adapter into quantised weights, one matrix at a time. The result is int8."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....quantized.formats import INT8
from ....quantized.module import QuantizedModule
from ....quantized.tensor import QuantizedWeight
from ....quantized.weights import quantize
from .. import floats
from .._compat import untie
from . import _compat, experts

# Weights that lie on a grid would mostly round back to where they were, and lose the adapter. On a
# grid with another step they fall anywhere, so that a small change survives on average.
OTHER_STEP = 1 + 1 / 16
_MERGED = "_numbakern_merged"  # on a layer of PEFT's, until it is unmerged


class _Change(NamedTuple):
    before: QuantizedWeight
    after: QuantizedWeight


def _put(module: Any, key: str, weight: QuantizedWeight) -> None:
    """`key` is "weight", or for a holder of experts "w1", "w2" or "w3"."""
    if isinstance(module, QuantizedModule):
        module.hold(key, weight)
    else:
        module.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)


def _rounded(values: Tensor, old: QuantizedWeight) -> tuple[Tensor, Tensor]:
    if (format := old.stored.format) is not INT8:
        warnings.warn(
            f"merging turns {format} weights into int8, which takes a byte for each; to keep their "
            "size, leave the adapter unmerged",
            stacklevel=2,
        )
    return quantize(values, "the merged weight", OTHER_STEP if format is INT8 else 1.0)


def _record(layer: Any, module: Any, key: str, new: QuantizedWeight) -> None:
    changes, current = vars(layer).setdefault(_MERGED, {}), getattr(module, key)
    is_continued = key in changes and changes[key].after.codes0 is current.codes0
    changes[key] = _Change(changes[key].before if is_continued else current, new)
    _put(module, key, new)


def merge_experts(layer: Any, safe_merge: bool = False, adapter_names: Any = None) -> None:
    """It is always safe: rounding refuses inf and NaN, before anything is replaced."""
    names = [n for n in _compat.adapters_to_merge(layer, adapter_names) if n in layer.lora_A]
    if not names:
        return
    held, (a, b) = layer.get_base_layer().int8, experts.term(layer, names)
    if held.shard:
        raise ValueError("sharded experts take no adapter; merge it before shard_experts")
    keys = ["w1", "w3"][: 1 + (held.w3 is not None)] if experts.is_first(layer) else ["w2"]
    merged = {}
    for key, part in zip(keys, b.chunk(len(keys), -1), strict=True) if b.any() else ():
        old = getattr(held, key)
        codes, scales = torch.empty(old.shape, dtype=torch.int8), a.new_empty(old.shape[:2])
        for e in range(len(old)):
            codes[e], scales[e] = _rounded(old[e].float().dequantize().addmm_(part[e].T, a[e]), old)
        merged[key] = old.with_int8(codes, scales)
    for key, new in merged.items():
        _record(layer, held, key, new)
    layer.merged_adapters.extend(names)


@contextmanager
def _on_float_twin(layer: Any) -> Iterator[Any]:
    """PEFT's own code so serves every method and variant."""
    module, holder = layer.get_base_layer(), layer
    while holder.base_layer is not module:
        holder = holder.base_layer
    holder.base_layer = twin = floats.twin(module)
    try:
        yield twin
    finally:
        holder.base_layer = module
    if getattr(twin, "bias", None) is not None:
        module.bias = twin.bias


def _requantised(values: Tensor, old: QuantizedWeight) -> QuantizedWeight:
    return old.with_int8(*_rounded(values.T if old.is_transposed else values, old))


def _differs(values: Tensor, old: QuantizedWeight) -> bool:
    """By a few rows at a time, since the first ones nearly always tell."""
    values = values.T if old.is_transposed else values
    old = old.replace(dtype=torch.float32, is_transposed=False)
    parts = torch.arange(len(old), device=old.device).split(64)
    return not all(torch.equal(values[ids], nn.functional.embedding(ids, old)) for ids in parts)


def is_on_dense(layer: Any) -> bool:
    if _compat.is_a(layer, _compat.TUNED_COPY):  # it only swaps modules
        return False
    return isinstance(getattr(layer.get_base_layer(), "weight", None), QuantizedWeight)


def merge_dense(layer: Any, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """`own` is PEFT's method, here and below."""
    if not is_on_dense(layer):
        return own(*args, **kwargs)
    module, merged = layer.get_base_layer(), list(layer.merged_adapters)
    with _on_float_twin(layer) as twin:
        own(*args, **kwargs)
    if _differs(twin.weight, module.weight):
        try:
            _record(layer, module, "weight", _requantised(twin.weight, module.weight))
        except ValueError:
            layer.merged_adapters[:] = merged
            raise


def unmerge_dense(layer: Any, own: Callable[[], None]) -> None:
    """Puts back the very codes that were there, unless something else has been merged since."""
    changes = vars(layer).pop(_MERGED, {})
    if not is_on_dense(layer):
        return own()
    with _on_float_twin(layer) as twin:
        own()
    if change := changes.get("weight"):
        old = (module := layer.get_base_layer()).weight
        is_last = old.codes0 is change.after.codes0
        _put(module, "weight", change.before if is_last else _requantised(twin.weight, old))


def unmerge_experts(layer: Any, own: Callable[[], None]) -> None:
    changes = vars(layer).pop(_MERGED, {})
    if not experts.is_on_quantized(layer) or not layer.merged:
        return own()
    for key, change in changes.items():
        _put(layer.get_base_layer().int8, key, change.before)
    layer.merged_adapters.clear()


@contextmanager
def unloading(model: Any) -> Iterator[None]:
    """Merging parts a tied head from its embedding, and `tie_weights` must not undo that."""
    floats.forget_decoder(model)
    config: Any = getattr(model, "config", None)
    is_ours = getattr(config, "tie_word_embeddings", False) and floats.holds_quantized(model)
    yield
    head = model.get_output_embeddings() if is_ours else None
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        config.tie_word_embeddings = False
        untie(model, next(f"{n}.weight" for n, m in model.named_modules() if m is head))


def forget(module: nn.Module) -> None:
    """The codes from before a merge, in a model that is float again."""
    vars(module).pop(_MERGED, None)
