"""`MoEFeedForward`, and the module that holds its experts."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..quantized.linear import Int8Linear, check_size
from ..quantized.module import QuantizedModule
from ..quantized.tensor import QuantizedWeight
from ..quantized.weights import is_int8, quantize
from ..runtime import operators
from ..runtime._compat import BUFFERS, MODULES, PARAMETERS, is_hooked
from ..runtime.tensors import is_plain
from .activations import check_activation
from .adapters import Adapters
from .experts import MAX_EXPERTS, Experts, check_indices, check_limits
from .functional import apply_experts
from .routing import Router, Routes, routing

BIASES = Experts._fields[6:]
_BLANK = (
    "this MoEFeedForward's experts hold only zeros, and are frozen, so training will not change "
    "that; fill it with load_state_dict, or make it with from_float or from_module"
)


def _argument(number: int, part: str) -> Any:
    """An attribute that is a stack's "codes" or "scales", as `fused_experts` takes them."""

    def get(self: Any) -> Any:
        weight = self.__dict__[PARAMETERS].get(self.weight_names[number])
        if weight is not None and weight.is_writable:
            return getattr(weight, f"{part}0")
        return weight if part == "codes" else None

    def put(self: Any, value: Any) -> None:
        if value is not None and not isinstance(value, QuantizedWeight):
            self._set_part(self.weight_names[number], **{part: value})
        elif part == "codes":
            self.hold(self.weight_names[number], value)

    return property(get, put)


def _warn_of_old_pickle() -> None:
    warnings.warn(
        "these experts come from an older pickle, and stay frozen; to train them, save the model "
        "with save_pretrained and load that, or call dequantize()",
        stacklevel=3,
    )


class Int8Experts(QuantizedModule):
    """A layer's experts in any format, and their biases, as frozen parameters."""

    weight_names = ("w1", "w2", "w3")
    scales1, scales2, scales3 = (_argument(number, "scales") for number in range(3))

    def __init__(
        self,
        experts: Experts,
        activation: str = "silu",
        limit: float | None = None,
        activation_dtype: torch.dtype | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_activation(activation, limit)
        is_int8(activation_dtype)
        self.activation, self.limit, self.activation_dtype = activation, limit, activation_dtype
        self.shard: Any = None  # set by shard_experts
        self.fill(experts, dtype)

    def fill(self, experts: Experts, dtype: torch.dtype) -> None:
        """`dtype` is the one that the weights stand for."""
        for name, weight, scales in zip(self.weight_names, experts[:3], experts[3:6], strict=True):
            if weight is not None and scales is not None:
                weight = QuantizedWeight.of_int8(weight, scales, dtype, self.activation_dtype)
            elif isinstance(weight, QuantizedWeight):
                weight = weight.replace(dtype=dtype, activation_dtype=self.activation_dtype)
            self.hold(name, weight)
        for name, bias in zip(BIASES, experts[6:], strict=True):
            self.hold(name, bias)

    def _stored_as(self) -> dict[str, tuple[str, str]]:
        return {name: (f"w{n}", f"scales{n}") for n, name in enumerate(self.weight_names, 1)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold the biases as buffers."""
        if "w1" in state[BUFFERS] and type(self) is Int8Experts:
            state["on_unfreeze"] = _warn_of_old_pickle
        super().__setstate__(state)
        for name in BIASES:
            if name in self.__dict__[BUFFERS]:
                self.hold(name, self.__dict__[BUFFERS].pop(name))

    def _stays_in_place(self, param: Tensor) -> bool:
        return True  # this module is never called, so no hook would bring its biases back

    def tensors(self) -> Experts:
        """An int8 stack as its codes and scales, and any other as it is, with None for scales."""
        own, (first, second, third) = self.__dict__[PARAMETERS], self.weight_names
        w1, w2, w3 = own[first], own[second], own[third]
        scales1 = scales2 = scales3 = None
        # Written out, since this runs for every token.
        if w1.is_writable:
            w1, scales1 = w1.codes0, w1.scales0
        if w2.is_writable:
            w2, scales2 = w2.codes0, w2.scales0
        if w3 is not None and w3.is_writable:
            w3, scales3 = w3.codes0, w3.scales0
        return Experts(
            w1, w2, w3, scales1, scales2, scales3, own["bias1"], own["bias2"], own["bias3"]
        )

    def freeze_biases(self) -> None:
        """The kernels give them no gradient."""
        biases = [b for b in self.tensors()[6:] if b is not None and b.requires_grad]
        for bias in biases:
            bias.requires_grad_(False)
        if biases:
            warnings.warn(
                "the biases of quantised experts stay frozen; to train them, call requires_grad_() "
                "on the module of experts, which makes that float",
                stacklevel=2,
            )

    def weighted_sum(
        self, x: Tensor, indices: Tensor, weights: Tensor, adapters: Adapters | None = None
    ) -> Tensor:
        return self._weighted_sum(operators.autocast(x), Routes(indices, weights), adapters)

    def _weighted_sum(
        self, x: Tensor, routes: Router | Routes, adapters: Adapters | None = None
    ) -> Tensor:
        options = self.tensors(), self.activation, self.limit, self.activation_dtype
        if not is_dynamo_compiling() and self._if_blank:
            self._warn_if_blank(options[0].w2, x)
        if options[0].bias1 is not None and torch.is_grad_enabled() and not is_dynamo_compiling():
            self.freeze_biases()
        if self.shard is None:
            return apply_experts(x, routes, *options, x.dtype, adapters)
        if adapters:
            raise ValueError(
                "sharded experts take no adapter; merge it before shard_experts, or train with "
                "DistributedDataParallel"
            )
        indices, weights = routes.of(x)
        x, weights = self.shard.enter(x), self.shard.enter(weights)
        partial = apply_experts(x, Routes(indices, weights), *options, torch.float32)
        return self.shard.leave(partial).to(x.dtype)

    def extra_repr(self) -> str:
        experts, inner, dim = self.tensors().w1.shape
        return (
            f"{experts} x ({dim} -> {inner} -> {dim}), activation={self.activation}, "
            f"activation_dtype={self.activation_dtype}"
        )


class ConditionalFeedForward(Int8Experts):
    """gpt-fast's `cond_ffn`. As there, `w1` and `scales1` are the codes and scales of `weight1`."""

    weight_names = ("weight1", "weight2", "weight3")
    w1, w2, w3 = (_argument(number, "codes") for number in range(3))

    def forward(self, x: Tensor, expert_indices: Tensor) -> Tensor:
        """Each chosen expert's unweighted output: x [T, D] and indices [T, A] give [T, A, D]."""
        if not all(isinstance(tensor, Tensor) for tensor in (x, expert_indices)):
            raise TypeError("x and expert_indices must be tensors")
        if (
            x.dim() == 0
            or expert_indices.dim() != x.dim()
            or x.shape[:-1] != expert_indices.shape[:-1]
        ):
            raise ValueError(
                f"x has shape {list(x.shape)} and expert_indices {list(expert_indices.shape)}, "
                "but they must be [tokens, dim] and [tokens, experts for each]"
            )
        if not torch.compiler.is_compiling() and is_plain(expert_indices):
            check_indices(expert_indices, len(self.tensors().w1))  # while they have their shape
        copies = x.unsqueeze(-2).expand(*expert_indices.shape, -1)
        indices = expert_indices[..., None]
        return self.weighted_sum(copies, indices, x.new_ones(indices.shape, dtype=torch.float32))

    def mix(self, x: Tensor, routes: Router | Routes) -> Tensor:
        """The weighted sum of what calling this module would give, hooks included."""
        if not is_hooked(self):
            return self._weighted_sum(x, routes)
        indices, weights = routes.of(x)
        return (self(x, indices) * weights[..., None]).sum(-2).to(x.dtype)


class MoEFeedForward(nn.Module):
    """An int8 mixture-of-experts layer, with the state dict of gpt-fast's.

    The input is [..., dim] in bfloat16, float16 or float32, and the output has its shape and
    dtype. The router works in float32, and ties go to the lower expert. Gradients reach the input
    and a float gate. `renormalize=False` keeps the chosen experts' softmax weights as they are;
    `activation`, `limit` and `activation_dtype` are those of `fused_experts`.

    The constructor makes a layer of zeros for `load_state_dict` to fill, with either kind of gate.

    >>> w1, w2, w3 = torch.randn(8, 32, 16), torch.randn(8, 16, 32), torch.randn(8, 32, 16)
    >>> layer = MoEFeedForward.from_float(torch.randn(8, 16), w1, w2, w3, 2)
    >>> layer(torch.randn(3, 16)).shape
    torch.Size([3, 16])
    """

    gate: nn.Module

    def __init__(
        self,
        dim: int,
        intermediate_size: int,
        num_experts: int,
        num_activated_experts: int,
        *,
        renormalize: bool = True,
        activation: str = "silu",
        limit: float | None = None,
        activation_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("dim", dim)
        check_size("intermediate_size", intermediate_size)
        check_size("num_experts", num_experts, MAX_EXPERTS)
        check_size("num_activated_experts", num_activated_experts, num_experts)
        check_limits(num_experts, intermediate_size, dim, num_activated_experts)
        self.dim, self.intermediate_size, self.num_experts = dim, intermediate_size, num_experts
        self.num_activated_experts, self.renormalize = num_activated_experts, renormalize
        self.gate = _float_gate(torch.zeros(num_experts, dim))
        up, down = (num_experts, intermediate_size, dim), (num_experts, dim, intermediate_size)
        codes = [torch.zeros(shape, dtype=torch.int8) for shape in (up, down, up)]
        scales = [torch.ones(shape[:2], dtype=torch.float32) for shape in (up, down, up)]
        self.cond_ffn = ConditionalFeedForward(
            Experts(*codes, *scales), activation, limit, activation_dtype
        )
        self.cond_ffn._if_blank = _BLANK

    @classmethod
    def from_float(
        cls,
        gate: Tensor,
        w1: Tensor,
        w2: Tensor,
        w3: Tensor,
        num_activated_experts: int,
        **options: Any,
    ) -> Self:
        """Quantise w1, w3 [E, I, D] and w2 [E, D, I], a few rows at a time; copy gate [E, D]."""
        if not isinstance(gate, Tensor) or not gate.is_floating_point():
            raise TypeError("gate must be a float tensor of shape [experts, dim]")
        layer = cls._empty_like(gate, w1, w2, w3, num_activated_experts, options)
        dtype = torch.float32 if gate.dtype is torch.float64 else gate.dtype
        layer.gate = _float_gate(gate.detach().to("cpu", dtype, copy=True).contiguous())
        for number, weight in zip("123", (w1, w2, w3), strict=True):
            layer._adopt(number, *quantize(weight, f"w{number}"))
        return layer

    @classmethod
    def from_module(cls, layer: Any, **options: Any) -> Self:
        """Convert a gpt-fast style layer. Its gate and int8 experts are shared, not copied."""
        try:
            gate, source = layer.gate, layer.cond_ffn
            weights = (source.w1, source.w2, source.w3)
            new = cls._empty_like(gate.weight, *weights, layer.num_activated_experts, options)
            for number, weight in zip("123", weights, strict=True):
                if weight.dtype is torch.int8:
                    new._adopt(number, weight, getattr(source, f"scales{number}"))
                else:
                    new._adopt(number, *quantize(weight, f"cond_ffn.w{number}"))
            if gate.weight.dtype is torch.int8:
                gate = Int8Linear._sharing(
                    gate.weight, gate.scales, getattr(gate, "bias", None), None
                )
        except AttributeError as error:
            raise TypeError(
                f"layer is not built like gpt-fast's ({error}); pass its tensors to from_float"
            ) from None
        new.gate = gate
        return new.train(layer.training)

    @classmethod
    def _empty_like(
        cls, gate: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, chosen: int, options: dict[str, Any]
    ) -> Self:
        if not isinstance(w1, Tensor) or w1.dim() != 3:
            raise ValueError("w1 must be a tensor of shape [experts, inner, dim]")
        experts, inner, dim = w1.shape
        for name, tensor, shape in (
            ("gate", gate, [experts, dim]),
            ("w2", w2, [experts, dim, inner]),
            ("w3", w3, [experts, inner, dim]),
        ):
            if not isinstance(tensor, Tensor) or list(tensor.shape) != shape:
                raise ValueError(f"{name} must be a tensor of shape {shape}, to go with w1")
        with torch.device("meta"):
            return cls(dim, inner, experts, chosen, **options)

    def _adopt(self, number: str, codes: Tensor, scales: Tensor) -> None:
        self.cond_ffn._if_blank = ""
        for name, tensor in ((f"w{number}", codes), (f"scales{number}", scales)):
            tensor = tensor.detach()
            setattr(self.cond_ffn, name, tensor if tensor.stride(-1) == 1 else tensor.contiguous())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Take on the checkpoint's kind of gate, before torch goes on to load the children."""
        loaded, old = state_dict.get(f"{prefix}gate.weight"), self.gate
        if isinstance(loaded, Tensor) and type(old) in (nn.Linear, Int8Linear):
            weight: Tensor = old.weight  # type: ignore[assignment]
            if loaded.dtype is torch.int8 and type(old) is nn.Linear:
                self.gate = Int8Linear(self.dim, self.num_experts, device=weight.device)
            elif loaded.is_floating_point() and type(old) is Int8Linear:
                self.gate = _float_gate(
                    torch.zeros(weight.shape, dtype=loaded.dtype, device=weight.device)
                )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, int64 [..., A] with the best first, and their float32 weights."""
        x = operators.autocast(x)
        return tuple(routing(x, self.gate, self.num_activated_experts, self.renormalize).of(x))  # type: ignore[return-value]

    def forward(self, x: Tensor) -> Tensor:
        x, children = operators.autocast(x), self.__dict__[MODULES]
        routes = routing(x, children["gate"], self.num_activated_experts, self.renormalize)
        return children["cond_ffn"].mix(x, routes)

    def extra_repr(self) -> str:
        return f"num_activated_experts={self.num_activated_experts}, renormalize={self.renormalize}"


def _float_gate(weight: Tensor) -> nn.Linear:
    gate = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    gate.weight = nn.Parameter(weight)
    return gate
