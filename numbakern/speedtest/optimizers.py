"""Optimizer steps: ours, torch's, and the memory limit."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..optim import FusedAdagrad, FusedAdamW, FusedSGD
from ..optim.reference import Reference
from ..optim.state.pages import on_large_pages
from . import probes
from .timing import LIMIT, OURS, Contender, relative_error

Entrants = dict[str, Callable[[], Contender]]
RULES: dict[str, tuple[Any, dict[str, float], int]] = {  # our class, its arguments, its moments
    "AdamW": (FusedAdamW, {"lr": 1e-3, "weight_decay": 0.01}, 2),
    "SGD": (FusedSGD, {"lr": 1e-3, "momentum": 0.9}, 1),
    "Adagrad": (FusedAdagrad, {"lr": 1e-3}, 1),
}
_SAMPLE = 4096


def parameters(sizes: Sequence[int], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    noise = torch.randn(min(max(sizes), 1 << 20), dtype=dtype)

    def random(size: int, scale: float) -> Tensor:
        return (noise * scale).repeat(-(-size // len(noise)))[:size].clone()

    params = [random(size, 0.02).requires_grad_() for size in sizes]
    for param in params:
        param.grad = random(param.numel(), 1e-3)
    return params


def stepping(
    step: Callable[[], Any], params: list[Tensor], rule: str = "AdamW", clip: float | None = None
) -> Contender:
    """A contender for `step`, whose first call is compared with the reference."""

    def error() -> float:
        ours, arguments, _ = RULES[rule]
        grads: list[Any] = [param.grad for param in params]
        sample = params[0].detach().flatten()[:_SAMPLE]
        sample.grad = grads[0].flatten()[:_SAMPLE].clone()
        if clip:
            sample.grad *= min(clip / float(torch.nn.utils.get_total_norm(grads)), 1)
        reference = Reference(ours._torch_class, [sample], **arguments)  # type: ignore[arg-type]
        reference.step()
        step()
        return relative_error(sample, reference.params[0])

    return Contender(lambda _: step(), error)


def limits(params: list[Tensor], slots: int) -> Entrants:
    """Loops that read the gradients, and rewrite as much as the weights and this many slots."""

    @cache
    def buffers() -> list[list[Any]]:
        return [
            [p.grad, *(on_large_pages(torch.empty_like(p)).fill_(1) for _ in range(1 + slots))]
            for p in params
        ]

    def limit(ahead: int) -> Contender:
        run = probes.rewriter(buffers(), ahead)
        return Contender(lambda _: run())

    return {f"{LIMIT} prefetching {ahead}": partial(limit, ahead) for ahead in (0, 1024)}


def entrants(params: list[Tensor], rule: str = "AdamW", default_loop: bool = True) -> Entrants:
    """They share the parameters and gradients, so that the largest cases fit in memory."""
    ours, arguments, moments = RULES[rule]

    def build(kind: Any, **options: Any) -> Contender:
        return stepping(kind(params, **arguments, **options).step, params, rule)

    found: Entrants = {
        OURS: partial(build, ours),
        "torch fused": partial(build, ours._torch_class, fused=True),
    }
    if default_loop:
        found["torch default"] = partial(build, ours._torch_class)
    return found | limits(params, moments)
