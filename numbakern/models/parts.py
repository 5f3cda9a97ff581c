"""What families build their descriptions from: each takes a module's name, and gives its record."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..decoder import (
    Attention,
    Block,
    Convolution,
    Description,
    FeedForward,
    Linear,
    LowRank,
    Mixer,
    Mixture,
    Norm,
    Rotary,
)
from ..decoder.description import Body
from ..quantized.formats.record import Apart
from ..quantized.tensor import QuantizedWeight
from . import rotary
from .cuts import Cut, rows_in
from .settings import Settings
from .tensors import Stacks, Tensors, Unsupported

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head"
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def _quantized_in(part: Any) -> Iterator[QuantizedWeight]:
    if isinstance(part, QuantizedWeight):
        yield part
    elif isinstance(part, tuple):
        for member in part:
            yield from _quantized_in(member)


def _has_half_cache(model: Description) -> bool:
    """As in llama.cpp, for GGUF's types, unless the activations are to keep more than 8 bits.

    Those are the formats that hold their own scales. Its float files have no other weights.
    """
    weights = [*_quantized_in(model)]
    own = [w for w in weights if not isinstance(w.stored.format.scale, Apart)]
    is_gguf = len(own) == len(weights) or any(w.stored.format.codes for w in own)
    is_rounded = any(w.activation_dtype is not torch.int16 for w in own)
    return model.dtype is torch.float32 and is_gguf and is_rounded


class Parts:
    def __init__(self, settings: Settings, tensors: Tensors, dtype: torch.dtype) -> None:
        self.s, self.tensors, self.dtype, self.dim = settings, tensors, dtype, settings.hidden_size
        self.norm_offset = 0.0  # which a family sets, if its norms' weights start from zero

    @property
    def activation(self) -> str:
        if self.s.hidden_act not in _ACTIVATIONS:
            raise Unsupported(f"the activation is {self.s.hidden_act}")
        return _ACTIVATIONS[self.s.hidden_act]

    def window(self, number: int, is_usual: bool) -> int | None:
        """Of a layer that `layer_types` lists as sliding. Without that list, `is_usual` says."""
        kind = self.s.layer_types[number] if self.s.layer_types else None
        if kind not in (None, "sliding_attention", "full_attention"):
            raise Unsupported(f"layer {number} has {kind}")
        return (
            self.s.sliding_window if (kind == "sliding_attention" if kind else is_usual) else None
        )

    def norm(self, name: str, width: int | None = None, **fields: Any) -> Norm:
        weight = self.tensors.floats(f"{name}.weight", (width or self.dim,))
        return Norm(weight, self.s.rms_norm_eps, self.norm_offset)._replace(**fields)

    def scalar(self, name: str, usual: float) -> float:
        """A gain that transformers rounds to the model's dtype, and that a live one may hold."""
        is_held = self.tensors.has(name)
        value = self.tensors.floats(name, ()) if is_held else torch.tensor(usual, device="cpu")
        return float(value.to(self.dtype))

    def linear(self, name: str, rows: int, channels: int, has_bias: bool = False) -> Linear:
        weight = self.tensors.matrix(f"{name}.weight", (rows, channels))
        bias = self.tensors.floats(f"{name}.bias", (rows,)) if has_bias else None
        return Linear(weight, bias, self.tensors.term(name, (rows, channels)))

    def fused(self, name: str, cuts: Sequence[Cut], has_bias: bool = False) -> list[Linear]:
        """The parts of a layer that reads the stream, which each have some of its rows."""
        shape = sum(len(span) for cut in cuts for span in cut), self.dim
        if not (pieces := self.tensors.pieces(f"{name}.weight", shape)):
            whole = self.linear(name, *shape, has_bias)
            return [whole._replace(rows=cut) for cut in cuts]
        term = self.tensors.term(name, shape)
        terms = (term and LowRank(term.a, _dense(term.b[:, rows_in(cut)])) for cut in cuts)
        return [Linear(piece, None, own) for piece, own in zip(pieces, terms, strict=True)]

    def convolution(
        self, name: str, channels: int, taps: int, has_bias: bool = False
    ) -> Convolution:
        bias = self.tensors.floats(f"{name}.bias", (channels,)) if has_bias else None
        return Convolution(self.tensors.floats(f"{name}.weight", (channels, 1, taps)), bias)

    def router(self, name: str, rows: int, has_bias: bool = False) -> Linear:
        """It stays in float, and is so small that an adapter is added to a copy."""
        weight = self.tensors.floats(f"{name}.weight", (rows, self.dim))
        if term := self.tensors.term(name, (rows, self.dim)):
            weight = weight + (term.b.T @ term.a).to(weight.dtype)
        return Linear(weight, self.tensors.floats(f"{name}.bias", (rows,)) if has_bias else None)

    def attention(
        self, name: str, has_bias: bool = False, out_has_bias: bool | None = None, **fields: Any
    ) -> Attention:
        queries = self.s.num_attention_heads * self.s.head_dim
        keys = self.s.num_key_value_heads * self.s.head_dim
        out_has_bias = has_bias if out_has_bias is None else out_has_bias
        return Attention(
            query=self.linear(f"{name}.q_proj", queries, self.dim, has_bias),
            key=self.linear(f"{name}.k_proj", keys, self.dim, has_bias),
            value=self.linear(f"{name}.v_proj", keys, self.dim, has_bias),
            out=self.linear(f"{name}.o_proj", self.dim, queries, out_has_bias),
            head_width=self.s.head_dim,
            **fields,
        )

    def head_norms(self, name: str) -> dict[str, Any]:
        """Fields of an attention whose queries and keys are normalised head by head."""
        query, key = (self.norm(f"{name}.{part}_norm", self.s.head_dim) for part in "qk")
        return {"query_norm": query, "key_norm": key}

    def feed_forward(self, name: str, inner: int, has_bias: bool = False) -> FeedForward:
        return FeedForward(
            gate=self.linear(f"{name}.gate_proj", inner, self.dim, has_bias),
            up=self.linear(f"{name}.up_proj", inner, self.dim, has_bias),
            down=self.linear(f"{name}.down_proj", self.dim, inner, has_bias),
            activation=self.activation,
        )

    def experts(self, name: str, stacks: Stacks) -> FeedForward:
        held, (count, inner, dim) = self.tensors.experts(name, stacks), stacks[:3]
        first = self.tensors.term(f"{name}.gate_up_proj", (count, 2 * inner, dim))
        last = self.tensors.term(f"{name}.down_proj", (count, dim, inner))
        gate, up = (first and LowRank(first.a, _dense(first.b[..., h])) for h in stacks.halves)
        assert held.w3 is not None
        return FeedForward(
            gate=Linear(held.w1, held.bias1, gate),
            up=Linear(held.w3, held.bias3, up),
            down=Linear(held.w2, held.bias2, last),
            activation=self.activation,
        )

    def mixture(
        self, name: str, count: int, inner: int, router: str = "gate", **layout: bool
    ) -> Mixture:
        stacks = Stacks(count, inner, self.dim, **layout)
        return Mixture(
            router=self.router(f"{name}.{router}", count, stacks.has_bias),
            experts=self.experts(f"{name}.experts", stacks),
            chosen=self.s.num_experts_per_tok,
            renormalize=getattr(self.s, "norm_topk_prob", True),
            all_reduce=self.tensors.all_reduce(f"{name}.experts"),
        )

    def layer(self, name: str, first: Body, second: Body, gain: float = 1.0) -> list[Block]:
        """The usual two blocks, under the usual names of their norms."""
        return [
            Block(self.norm(f"{name}.input_layernorm"), first, gain),
            Block(self.norm(f"{name}.post_attention_layernorm"), second, gain),
        ]

    def rotary(self, parameters: Any = None, width: int = 0, buffer: str = "inv_freq") -> Rotary:
        """A live model has its frequencies at hand, and may have rounded them."""
        parameters = parameters or rotary.parameters_of(self.s)
        found = rotary.rotary(parameters, width or self.s.head_dim, self.s)
        if not self.tensors.has(name := f"model.rotary_emb.{buffer}"):
            return found
        held = self.tensors.floats(name, (found.pairs,))  # the short or the long ones, as last used
        return found._replace(frequencies=held) if found.long is None else found

    def model(
        self,
        layer: Callable[["Parts", str, int], Sequence[Any]],
        turning: Rotary | None = None,
        norm: Norm | Mixer | None = None,
        **fields: Any,
    ) -> Description:
        """`layer(parts, name, number)` gives each layer's blocks."""
        numbers, shape = range(self.s.num_hidden_layers), (self.s.vocab_size, self.dim)
        embedding, turning = self.tensors.matrix(EMBEDDING, shape), turning or self.rotary()
        if self.s.tie_word_embeddings and not self.tensors.has(f"{HEAD}.weight"):
            head = Linear(embedding, low_rank=self.tensors.term(HEAD, shape))
        else:
            head = self.linear(HEAD, *shape)
        model = Description(
            embedding=embedding,
            blocks=tuple(block for n in numbers for block in layer(self, f"model.layers.{n}", n)),
            norm=norm or self.norm("model.norm"),
            head=head,
            frequencies=turning.frequencies,
            rotary_gain=turning.gain,
            long_frequencies=turning.long,
            long_after=turning.long_after,
            dtype=self.dtype,
            **fields,
        )
        return model._replace(cache_dtype=torch.float16 if _has_half_cache(model) else None)


def _dense(factor: Tensor) -> Tensor:
    return factor if factor.stride(-1) == 1 else factor.contiguous()
