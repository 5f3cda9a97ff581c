"""transformers' experts modules: recognising what one computes, and running it on our kernels."""

import warnings
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...moe import reference
from ...moe.activations import ACTIVATIONS
from ...moe.adapters import Adapters
from ...moe.experts import Experts
from ...moe.layer import Int8Experts
from ...quantized import _compat as tensors
from ...quantized.module import stay_frozen
from ...quantized.tensor import BECOMES_FLOAT
from ...runtime._compat import MODULES, PARAMETERS
from . import _compat
from .config import METHOD
from .weak import WeakCall

Quantised = list[tuple[Tensor, Tensor]]  # codes and scales of each matrix in one parameter
_COLUMNS = 8  # of a probe that are compared; each holds the whole grid


class UnsupportedExpertsError(Exception):
    """Carries the reason."""


@dataclass(frozen=True)
class Recipe:
    """How a module's parameters map to W1, W2 and W3, and what lies between them."""

    first: str  # the name of the parameter that holds W1, and W3 if there is one
    halves: tuple[slice, ...]  # of its rows
    is_transposed: bool
    activation: str
    limit: float | None

    @property
    def keys(self) -> tuple[str, ...]:
        return self.first, "down_proj"

    def matrices(self, name: str, weight: Tensor) -> list[Tensor]:
        """Views [E, N, K] of the matrices in one of the module's two weights."""
        weight = weight.mT if self.is_transposed else weight
        return [weight[:, half] for half in self.halves] if name == self.first else [weight]


def holds_experts(module: nn.Module) -> bool:
    if isinstance(module, Int8Experts):  # the child of one that does
        return False
    if _compat.gate_function(module) and hasattr(module, "is_transposed"):
        return True
    name, shapes = type(module).__name__, [p.dim() for p in module.parameters(recurse=False)]
    return "Expert" in name and not name.endswith("Router") and max(shapes, default=0) >= 2


def is_installed(module: nn.Module) -> bool:
    return isinstance(getattr(module, "int8", None), Int8Experts)


def stand_ins(module: nn.Module) -> dict[str, Tensor]:
    """What `install` has left of the module's parameters: their shapes and dtypes."""
    return {k: v for k, v in vars(module).items() if isinstance(v, Tensor) and v.is_meta}


def recognise(module: Any) -> Recipe:
    """Find our activation that equals the module's own, by trying both on a grid of values.

    Flags prove nothing: several models override `_apply_gate` and leave every flag as it was.
    """
    if not hasattr(module, "is_transposed") or not _compat.gate_function(module):
        raise UnsupportedExpertsError("it does not use transformers' experts interface")
    first = "gate_up_proj" if module.has_gate else "up_proj"
    known = {first, "down_proj"} | (
        {f"{first}_bias", "down_proj_bias"} if module.has_bias else set()
    )
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedExpertsError("it normalises each expert's output")
    if odd := known ^ set(stand_ins(module) if is_installed(module) else module.state_dict()):
        raise UnsupportedExpertsError(f"its parameters are not the usual ones: {sorted(odd)}")
    up, down = (getattr(module, name).shape for name in (first, "down_proj"))
    dim, inner = (down[2], down[1]) if module.is_transposed else down[1:]
    if up[1 if module.is_transposed else 2] != dim:
        raise UnsupportedExpertsError("its input and output widths differ")

    sizes = torch.tensor(
        [0.1, 0.5, 1, 2, 3, 5, 8, 13, 40, 1e3, 1e5], dtype=torch.float32, device="cpu"
    )
    grid = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2)
    rows = inner * (1 + module.has_gate)
    places = torch.arange(len(grid), device="cpu")[:, None] + torch.arange(inner, device="cpu")
    gate, up = grid[places % len(grid)].unbind(
        -1
    )  # each [grid, inner], and different in each column
    halves = (slice(inner), slice(inner, None)), (slice(0, None, 2), slice(1, None, 2))
    limits = [
        v for k, v in vars(module).items() if "limit" in k and isinstance(v, (int, float)) and v > 0
    ]
    for layout in halves if module.has_gate else [(slice(None),)]:
        probe = gate.new_empty(len(grid), rows)
        for half, values in zip(layout, (gate, up), strict=False):
            probe[:, half] = values
        theirs = (_compat.gate_function(module) if module.has_gate else module.act_fn)(probe)[
            :, :_COLUMNS
        ].double()
        ours = gate[:, :_COLUMNS].double(), up[:, :_COLUMNS].double() if module.has_gate else None
        for activation, limit in product(ACTIVATIONS, [None, *limits]):
            expected = reference.activate(*ours, activation, limit)
            slack = 2e-6 * (
                1 if ours[1] is None else 1 + ours[1].abs().clamp(max=limit or torch.inf)
            )
            if ((theirs - expected).abs() <= 1e-5 * expected.abs() + slack).all():
                return Recipe(first, layout, module.is_transposed, activation, limit)
    raise UnsupportedExpertsError("its gate function is none of numbakern's activations")


def install(
    module: Any, recipe: Recipe, weights: list[Quantised], activation_dtype: torch.dtype | None
) -> None:
    """Attach int8 experts that have these weights, and the module's biases."""
    first, [(w2, scales2)] = weights
    (w1, scales1), (w3, scales3) = [*first, (None, None)][:2]
    bias1 = bias2 = bias3 = None
    if module.has_bias:
        both = getattr(module, f"{recipe.first}_bias")
        parts = [module.down_proj_bias, *(both[:, half] for half in recipe.halves)]
        bias2, bias1, bias3 = [
            *(part.detach().float().contiguous().clone() for part in parts),
            None,
        ][:3]
    experts = Experts(w1, w2, w3, scales1, scales2, scales3, bias1, bias2, bias3)  # type: ignore[arg-type]
    attach(module, recipe, experts, activation_dtype)


def attach(
    module: Any, recipe: Recipe, experts: Experts, activation_dtype: torch.dtype | None
) -> None:
    """Replace the module's parameters by a child `int8`, and send its forward pass to that."""
    settings = recipe.activation, recipe.limit, activation_dtype, module.down_proj.dtype
    module.int8, module.recipe = Int8Experts(experts, *settings).train(module.training), recipe
    module.int8.answer_unfreezing(WeakCall(_train, module))
    for name, param in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        # The model's initialiser and some forward passes ask these for their shape or dtype.
        setattr(module, name, torch.empty(param.shape, dtype=param.dtype, device="meta"))
    # A config of its own, so that only this module is sent to us, and nothing can send it back.
    module.float_config, module.config = module.config, _compat.with_experts(module.config, METHOD)


def _expanded(module: Any, key: str, dtype: torch.dtype) -> Tensor:
    """The value of one of the float module's parameters."""
    held, recipe, name = module.int8, module.recipe, key.removesuffix("_bias")
    value = torch.empty(getattr(module, key).shape, dtype=dtype, device="cpu")
    numbers, halves = ("13", recipe.halves) if name == recipe.first else ("2", [slice(None)])
    for number, half in zip(numbers, halves, strict=False):
        if key != name:
            value[:, half] = getattr(held, f"bias{number}").detach()
            continue
        weight = getattr(held, f"w{number}").float()
        for e, matrix in enumerate((value.mT if recipe.is_transposed else value)[:, half]):
            matrix.copy_(weight[e])
    return value


def uninstall(module: Any, dtype: torch.dtype | None, trains: bool) -> None:
    """Give the module float parameters again, with the values that its codes stand for.

    They are the objects that its child held, so a list of parameters from before still trains it.
    """
    held, first = module.int8, module.recipe.first
    if held.shard:
        raise ValueError("this rank holds only a slice of the experts, so they cannot become float")
    held.answer_unfreezing(stay_frozen)  # W3 is left over
    dtype = dtype or held.w2.dtype
    heirs = {first: held.w1, "down_proj": held.w2}
    if module.has_bias:
        heirs |= {f"{first}_bias": held.bias1, "down_proj_bias": held.bias2}
    for key in stand_ins(module) | dict(module.named_parameters(recurse=False)):
        tensors.swap(heirs[key], nn.Parameter(_expanded(module, key, dtype), trains))
        vars(module).pop(key, None)
        # New tables, since this may be called from a loop over the old ones.
        vars(module)[PARAMETERS] = vars(module)[PARAMETERS] | {key: _compat.mark_loaded(heirs[key])}
    vars(module)[MODULES] = {k: child for k, child in vars(module)[MODULES].items() if k != "int8"}
    del module.recipe
    module.config = vars(module).pop("float_config", _compat.with_experts(module.config, "eager"))


def _train(module: Any) -> None:
    warnings.warn(BECOMES_FLOAT, stacklevel=4)
    uninstall(module, None, trains=True)


def _forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters | None = None,
) -> Any:
    held = module._modules["int8"]
    return held.weighted_sum(hidden_states, top_k_index, top_k_weights, adapters)


ALL_EXPERTS_FUNCTIONS.register(METHOD, _forward)
