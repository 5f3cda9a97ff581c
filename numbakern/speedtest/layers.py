"""int8 layers: ours, torch's, and the read limit, on weights that are never in the cache."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ..moe import MoEFeedForward, reference
from ..quantized.linear import Int8Linear
from . import probes
from .timing import LIMIT, OURS, Contender, Result, Skip, relative_error

COLD_BYTES = 256 << 20
PATIENCE_SECONDS = 15  # for one call of a peer that is sure to take over twice our time
OURS_INT8 = f"{OURS}, int8 activations"
Forward = Callable[[Tensor], Tensor]
Entrants = dict[str, Callable[[], Contender]]


class Shape(NamedTuple):
    dim: int
    inner: int
    experts: int
    chosen: int


SHAPES = {
    "Granite": Shape(1024, 512, 32, 8),
    "Qwen3": Shape(2048, 768, 128, 8),
    "Mixtral": Shape(4096, 14336, 8, 2),
}


def _randomise(codes: Tensor, scales: Tensor) -> None:
    codes.view(-1).view(torch.int64).random_(-(2**63), None)
    # Scales that every peer's format holds exactly, and that keep outputs near 1.
    scales.copy_(
        torch.randint(8, 16, scales.shape) * 2.0 ** -(9 + codes.shape[-1].bit_length() // 2)
    )


class Workload:
    """Enough layers and inputs that rotating through them always reads from main memory."""

    layers: list[Any]
    dim: int
    dtype = torch.bfloat16  # of the inputs

    def __init__(self) -> None:
        self._built: dict[Any, list[Forward]] = {}
        self._seconds_per_token: dict[str, float] = {}
        self.inputs = cache(self._inputs)
        self.expected = cache(self._expected)

    def _inputs(self, tokens: int) -> list[Tensor]:
        return list(torch.randn(max(97 // tokens, 1), tokens, self.dim, dtype=self.dtype))

    def _expected(self, tokens: int) -> Tensor:
        raise NotImplementedError

    def weights_read(self, layer: Any, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def contender(self, build: Callable[[Any], Forward], tokens: int) -> Contender:
        """`build` turns one of our layers into a peer's, once for all token counts."""
        if build not in self._built:
            self._built[build] = [build(layer) for layer in self.layers]
        forwards, inputs = self._built[build], self.inputs(tokens)

        def run(turn: int) -> Tensor:
            return forwards[turn % len(forwards)](inputs[turn % len(inputs)])

        expected = self.expected(tokens)
        return Contender(run, lambda: relative_error(run(0)[: len(expected)], expected))

    def limit(self, tokens: int, streams: int) -> Contender:
        inputs, count = self.inputs(tokens), len(self.layers)
        readers = [
            probes.reader(
                self.weights_read(self.layers[turn % count], inputs[turn % len(inputs)]), streams
            )
            for turn in range(count * min(len(inputs), 16))
        ]
        return Contender(lambda turn: readers[turn % len(readers)]())

    def note_times(self, results: list[Result]) -> None:
        for result in results:
            if result.seconds and result.size >= 16:  # from where time follows the token count
                self._seconds_per_token[result.contender] = result.seconds / result.size

    def entrants(self, builders: Mapping[str, Callable[[Any], Forward]], tokens: int) -> Entrants:
        def enter(name: str) -> Contender:
            estimate = self._seconds_per_token.get(name, 0) * tokens
            if estimate > max(PATIENCE_SECONDS, 2 * self._seconds_per_token.get(OURS, 0) * tokens):
                raise Skip(f"would take up to {estimate:.0f} s a call")
            return self.contender(builders[name], tokens)

        found: Entrants = {name: partial(enter, name) for name in builders}
        if tokens <= 64:
            found |= {f"{LIMIT} {n} streams": partial(self.limit, tokens, n) for n in (2, 4, 8)}
        return found


class MoEWorkload(Workload):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.dim, count = shape.dim, -(-COLD_BYTES // (3 * shape.dim * shape.inner * shape.experts))
        self.layers = [MoEFeedForward(*shape).bfloat16() for _ in range(count)]
        for layer in self.layers:
            torch.nn.init.normal_(layer.gate.weight.requires_grad_(False), std=shape.dim**-0.5)
            experts = layer.cond_ffn.tensors()
            for codes, scales in zip(experts[:3], experts[3:6], strict=True):
                _randomise(codes, scales)

    def _expected(self, tokens: int) -> Tensor:
        layer, x = self.layers[0], self.inputs(tokens)[0][:3]
        routes = reference.route(x, layer.gate.weight, layer.num_activated_experts)
        return reference.experts(x, *routes, layer.cond_ffn.tensors())

    def weights_read(self, layer: Any, x: Tensor) -> list[Tensor]:
        chosen = layer.route(x)[0].unique().tolist()
        return [layer.gate.weight, *(w[e] for w in layer.cond_ffn.tensors()[:3] for e in chosen)]


class LinearWorkload(Workload):
    def __init__(self, rows: int, channels: int) -> None:
        super().__init__()
        self.dim = channels
        self.layers = [
            Int8Linear(channels, rows) for _ in range(-(-COLD_BYTES // (rows * channels)))
        ]
        for layer in self.layers:
            _randomise(layer.codes, layer.scales)

    def _expected(self, tokens: int) -> Tensor:
        layer = self.layers[0]
        return linear(self.inputs(tokens)[0][:3].double(), layer.codes.double()) * layer.scales

    def weights_read(self, layer: Any, x: Tensor) -> list[Tensor]:
        return [layer.codes]


def ours(layer: Any) -> Any:
    return layer


def ours_int8(layer: Any) -> Any:
    if isinstance(layer, Int8Linear):
        return Int8Linear._sharing(layer.codes, layer.scales, None, torch.int8)
    return MoEFeedForward.from_module(layer, activation_dtype=torch.int8)


def int8pack(codes: Tensor, scales: Tensor) -> Forward:
    narrow = scales.bfloat16()
    return lambda x: torch._weight_int8pack_mm(x, codes, narrow)


def floats(dtype: torch.dtype, codes: Tensor, scales: Tensor) -> Forward:
    weight = codes.to(dtype).mul_(scales[:, None])
    return lambda x: linear(x.to(dtype), weight)


def expert_loop(projection: Callable[[Tensor, Tensor], Forward], layer: Any) -> Forward:
    """The layer as torch code usually has it: a loop over the experts that were chosen."""
    tensors = layer.cond_ffn.tensors()
    w1, w2, w3 = (
        list(map(projection, *pair)) for pair in zip(tensors[:3], tensors[3:6], strict=True)
    )
    gate, chosen = layer.gate.weight.float(), layer.num_activated_experts

    def forward(x: Tensor) -> Tensor:
        logits, indices = linear(x.float(), gate).topk(chosen)
        weights, y = logits.softmax(-1), torch.zeros(x.shape)
        if len(x) == 1:  # nothing to gather or scatter
            for e, weight in zip(indices[0].tolist(), weights[0].tolist(), strict=True):
                y.add_(w2[e](silu(w1[e](x)) * w3[e](x)), alpha=weight)
            return y.to(x.dtype)
        for e in indices.unique().tolist():
            token, choice = torch.where(indices == e)
            rows = x[token]
            y.index_add_(
                0, token, w2[e](silu(w1[e](rows)) * w3[e](rows)) * weights[token, choice, None]
            )
        return y.to(x.dtype)

    return forward


MOE_BUILDERS: dict[str, Callable[[Any], Forward]] = {
    OURS: ours,
    OURS_INT8: ours_int8,
    "torch int8pack": partial(expert_loop, int8pack),
}
LINEAR_BUILDERS: dict[str, Callable[[Any], Forward]] = {
    OURS: ours,
    OURS_INT8: ours_int8,
    "torch int8pack": lambda layer: int8pack(layer.codes, layer.scales),
    "torch fp32": lambda layer: floats(torch.float32, layer.codes, layer.scales),
}
