"""Routing that is more than the softmax of the best logits."""

from math import exp, inf
from typing import NamedTuple

import torch
from torch import Tensor

from ...codegen import Floats, Singles, exists, kernel, run
from ...moe.kernels.router import ChooseJob, choose_kernel
from ...quantized.stored import check_rows
from ...runtime.tensors import FLOAT_DTYPES, floats_of
from ..planning import Planner, Room
from .linear import Linear, project
from .norm import Norm


class RouteJob(NamedTuple):
    scores: Singles  # [rows, experts]: logits, which their sigmoids replace
    bias: Floats
    gains: Floats  # or null
    gain: float
    is_sigmoid: bool
    eps: float
    choose: int  # the kernel's address
    groups: ChooseJob  # among each group's two best ranks together
    experts: ChooseJob  # among the ranks


@kernel
def route_kernel(job: RouteJob, row: int) -> None:
    count, chosen, groups = job.experts.experts, job.experts.chosen, job.groups.experts
    scores, ranks, size = (
        job.scores + row * count,
        job.experts.logits + row * count,
        count // groups,
    )
    for e in range(count):
        scores[e] = 1 / (1 + exp(-scores[e])) if job.is_sigmoid else scores[e]
        ranks[e] = scores[e] + job.bias[e]
    if job.groups.chosen < groups:
        for group in range(groups):
            first = second = -inf
            for e in range(group * size, (group + 1) * size):
                first, second = max(first, ranks[e]), max(second, min(first, ranks[e]))
            job.groups.logits[row * groups + group] = first + second
        run(job.choose, job.groups, row)
        for group in range(groups):
            is_chosen = False
            for i in range(job.groups.chosen):
                is_chosen |= job.groups.indices[row * job.groups.chosen + i] == group
            for e in range(group * size, (group + (not is_chosen)) * size):
                ranks[e] = -inf
    run(job.choose, job.experts, row)
    best = job.experts.indices + row * chosen
    weights, mass = job.experts.weights + row * chosen, job.eps
    for i in range(chosen):
        mass += scores[best[i]]
    for i in range(chosen):
        if job.is_sigmoid:
            weights[i] = scores[best[i]] / (mass if job.experts.renormalize else 1.0)
        weights[i] *= job.gain * (job.gains[best[i]] if exists(job.gains) else 1.0)


class Routing(NamedTuple):
    """The defaults are the usual routing."""

    is_sigmoid: bool = False  # an expert's weight is its own logit's sigmoid
    bias: Tensor | None = None  # [E]: added to the sigmoids, but only for the choice
    groups: int = 1  # of neighbouring experts, each ranked by its two best together
    chosen_groups: int = 1  # the only ones whose experts can be chosen
    eps: float = 1e-20  # added to the sum of the sigmoids that they are divided by
    gain: float = 1.0  # on the weights
    gains: Tensor | None = None  # [E]: likewise
    norm: Norm | None = None  # of the router's input

    def reference(
        self, router: Linear, x: Tensor, chosen: int, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, [B, T, chosen]."""
        logits = router.reference(self.norm.reference(x) if self.norm else x)
        scores = logits.sigmoid() if self.is_sigmoid else logits.softmax(-1)
        ranks = (scores if self.is_sigmoid else logits) + (0 if self.bias is None else self.bias)
        if self.chosen_groups < self.groups:
            ranks = ranks.unflatten(-1, (self.groups, -1))
            order = ranks.topk(2).values.sum(-1).sort(descending=True, stable=True).indices
            is_out = order.argsort() >= self.chosen_groups
            ranks = ranks.masked_fill(is_out[..., None], -torch.inf).flatten(-2)
        picks = ranks.sort(descending=True, stable=True).indices[..., :chosen]
        weights = scores.gather(-1, picks)
        weights = weights / (weights.sum(-1, keepdim=True) + self.eps) if renormalize else weights
        return picks, weights * self.gain * (1 if self.gains is None else self.gains[picks])

    def check(self, name: str, experts: int, chosen: int, dim: int) -> None:
        for part in ("bias", "gains"):
            if getattr(self, part) is not None:
                check_rows(f"{name}.{part}", getattr(self, part), FLOAT_DTYPES, (experts,))
        if self.norm:
            self.norm.check(f"{name}.norm", dim)
        kept, groups = self.chosen_groups, self.groups
        if not (type(kept) is type(groups) is int and 0 < kept <= groups and experts % groups == 0):
            raise ValueError(f"{name} needs 0 < chosen_groups <= groups, which divides {experts}")
        if kept < groups and (experts < 2 * groups or kept * experts < chosen * groups):
            raise ValueError(
                f"{name} has groups that are too small to choose {chosen} experts from"
            )
        if not self.is_sigmoid and (kept < groups or self.bias is not None):
            raise ValueError(f"{name} has groups or a bias, which need is_sigmoid")

    def plan(
        self, planner: Planner, router: Linear, x: Room, chosen: int, renormalize: bool
    ) -> tuple[int, int]:
        """Where each row's experts lie, and their weights."""

        def choice(count: int, kept: int) -> ChooseJob:
            logits, indices, weights = map(planner.room, (count, 2 * kept, kept))
            return ChooseJob(logits, indices, weights, count, kept, renormalize)

        experts, dim = router.weight.shape
        if self.norm:
            self.norm.plan(planner, x, x := planner.room(dim), planner.rows * dim)
        project(planner, x, [router], [scores := planner.room(experts)])
        job = RouteJob(
            scores=scores,
            bias=floats_of(self.bias),
            gains=floats_of(self.gains),
            gain=self.gain,
            is_sigmoid=self.is_sigmoid,
            eps=self.eps,
            choose=choose_kernel.address,
            groups=choice(self.groups, self.chosen_groups),
            experts=choice(experts, chosen),
        )
        planner.each(route_kernel, job, planner.rows)
        return job.experts.indices, job.experts.weights
