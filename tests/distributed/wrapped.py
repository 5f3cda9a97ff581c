"""What each of four ranks checks of the wrappers that hide their shards from an optimizer."""

import copy
import sys
from datetime import timedelta
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from numbakern.optim import FusedSGD, fuse, step_in_backward

FOLDER, RANK, RANKS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
CLIP = {"lr": 0.5, "max_grad_norm": 0.1}
HALF_WAY = {"lr": 2**-9, "stochastic_rounding": True}  # from 1 to the next bfloat16 below it
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD")
X = torch.linspace(-1, 1, 20).view(4, 5)


def network():
    """ZeRO leaves one rank none of its three tensors."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1, bias=False))


class Ones(nn.Module):
    """Its weights and their gradients are all 1, so that only the noise tells them apart."""

    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(1024).bfloat16() for _ in range(count))

    def forward(self, _):
        return sum(weight.float().sum() for weight in self.weights)


def fsdp1(model, strategy="FULL_SHARD", use_orig_params=True):
    pairs = (MESH.get_group(1), MESH.get_group(0)) if strategy == "HYBRID_SHARD" else None
    return FullyShardedDataParallel(
        model,
        process_group=pairs,
        sharding_strategy=ShardingStrategy[strategy],
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),
    )


def zero(model, kind=FusedSGD, **options):
    return ZeroRedundancyOptimizer(model.parameters(), kind, **options)


def fit(model, *optimizers, x=X[RANK : RANK + 1], steps=2):
    for _ in range(steps):
        model.zero_grad()
        model(x).mean().backward()
        for optimizer in optimizers:
            optimizer.step()


def from_all_ranks(value):
    dist.all_gather_object(values := [None] * RANKS, value)
    return values


def local_weights(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def assert_clips_as_one_process(model, optimizer):
    alone = network()
    fit(alone, reference := FusedSGD(alone.parameters(), **CLIP), x=X)
    fit(model, optimizer)
    norm = getattr(optimizer, "optim", optimizer).grad_norm
    assert_close((norm, model(X)), (reference.grad_norm, alone(X)))


def check_fsdp1_clips_by_the_global_norm():
    for strategy, original, group in product(STRATEGIES, (False, True), (None, dist.group.WORLD)):
        model = fsdp1(network(), strategy, original)
        assert_clips_as_one_process(model, FusedSGD(model.parameters(), shard_group=group, **CLIP))


def check_fsdp1_with_units_that_are_spread_differently():
    model = network()
    model[0] = fsdp1(model[0], "NO_SHARD")
    model = fsdp1(model)
    assert_clips_as_one_process(model, FusedSGD(model.parameters(), **CLIP))


def check_zero_clips_by_the_global_norm():
    model = DistributedDataParallel(network())
    assert_clips_as_one_process(model, zero(model, **CLIP))
    with pytest.raises(ValueError, match="requires using a functional optimizer"):
        zero(model, overlap_with_ddp=True, **CLIP)


def check_options_that_come_later():
    for wrap, build in (
        (fsdp1, lambda model, kind: kind(model.parameters(), lr=0.0)),
        (DistributedDataParallel, partial(zero, lr=0.0)),
    ):
        for kind in (FusedSGD, torch.optim.SGD):
            model = wrap(network())
            fit(model, optimizer := build(model, kind))
            if kind is torch.optim.SGD:
                fuse(getattr(optimizer, "optim", optimizer))
            optimizer.param_groups[0].update(CLIP)
            assert_clips_as_one_process(model, optimizer)


def check_one_ranks_inf_skips_everywhere():
    sharded, replicated = fsdp1(network()), DistributedDataParallel(network())
    for model, optimizer in (
        (sharded, FusedSGD(sharded.parameters(), skip_nonfinite=True)),
        (replicated, zero(replicated, skip_nonfinite=True)),
    ):
        before = local_weights(model)
        model(X).sum().backward()
        if RANK == 0:
            next(model.parameters()).grad.fill_(torch.inf)
        optimizer.step()
        assert torch.equal(local_weights(model), before)


def check_fsdp1_that_has_not_been_seen_to_run():
    model = fsdp1(network())
    optimizer = FusedSGD(model.parameters(), momentum=1e-9, **CLIP)
    weights, state = get_state_dict(model, optimizer)  # which steps on zeros
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_clips_as_one_process(model, optimizer)

    model = fsdp1(network())
    model(X).sum().backward()
    before = local_weights(model)
    with pytest.raises(ValueError, match="pass shard_group"):
        FusedSGD(model.parameters(), **CLIP).step()
    assert torch.equal(local_weights(model), before)


def check_fsdp1_refuses_to_step_in_backward():
    with pytest.raises(ValueError, match="before FSDP reduces"):
        step_in_backward(FusedSGD(fsdp1(network()).parameters()))


def check_one_rank_can_clip_by_itself_and_no_hook_stays():
    if RANK == 0:
        model = network()
        fit(model, optimizer := FusedSGD(model.parameters(), lr=0.0, max_grad_norm=1.0))
        norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
        assert_close(optimizer.grad_norm, norm)
    model = fsdp1(network())
    fit(model, FusedSGD(model.parameters()))
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    assert not nn.modules.module._global_forward_pre_hooks


def check_fsdp1s_parts_have_their_own_noise_and_their_replicas_the_same():
    for strategy, original in product(STRATEGIES, (False, True)):
        model = fsdp1(Ones(1), strategy, original)
        fit(model, FusedSGD(model.parameters(), **HALF_WAY))
        parts = from_all_ranks(local_weights(model))
        count = {"NO_SHARD": 1, "HYBRID_SHARD": 2}.get(strategy, RANKS)
        for a, b in product(range(RANKS), repeat=2):
            assert torch.equal(parts[a], parts[b]) == (a % count == b % count)


def check_zeros_ranks_have_their_own_noise_and_resume_from_one_ranks_groups():
    for count in (RANKS - 1, RANKS + 1):
        models = [DistributedDataParallel(Ones(count)) for _ in range(2)]
        fit(models[0], first := zero(models[0], seed=3, **HALF_WAY))
        assert len(local_weights(models[0]).view(count, -1).unique(dim=0)) == count
        first.consolidate_state_dict(RANKS - 1)
        saved = from_all_ranks(first.state_dict() if RANK == RANKS - 1 else None)[-1]
        second = zero(models[1], seed=3, **HALF_WAY)
        second.load_state_dict(saved)
        models[1].load_state_dict(models[0].state_dict())
        for model, optimizer in zip(models, (first, second), strict=True):
            fit(model, optimizer)
        assert torch.equal(*map(local_weights, models))


def check_fsdp1_resumes_with_its_noise():
    for original in (False, True):
        models = [fsdp1(Ones(3), use_orig_params=original) for _ in range(2)]
        first, second = (FusedSGD(m.parameters(), momentum=0.5, **HALF_WAY) for m in models)
        fit(models[0], first)
        weights, state = copy.deepcopy(get_state_dict(models[0], first))
        state["param_groups"] = from_all_ranks(state["param_groups"])[0]
        set_state_dict(models[1], second, model_state_dict=weights, optim_state_dict=state)
        for model, optimizer in zip(models, (first, second), strict=True):
            fit(model, optimizer)
        assert torch.equal(*map(local_weights, models))


def check_an_optimizer_for_each_tensor_has_one_processs_bits_on_every_rank():
    def run(model):
        torch.manual_seed(RANK)
        fit(model, *(FusedSGD([param], **HALF_WAY) for param in model.parameters()))
        return torch.stack(
            [p.full_tensor() if type(p) is DTensor else p for p in model.parameters()]
        )

    alone = run(Ones(3)).detach()
    assert len(alone.unique(dim=0)) == 3
    others = Ones(2)
    extra = [FusedSGD([param], **HALF_WAY) for param in others.parameters() if RANK == 0]
    fit(others, *extra[:1], steps=1)
    for model in (DistributedDataParallel(Ones(3)), fully_shard(Ones(3), mesh=MESH)):
        assert all(torch.equal(weights, alone) for weights in from_all_ranks(run(model).detach()))


def check_replicas_stay_equal_beside_a_ranks_own_tensor():
    model, own = Ones(1), nn.Parameter(torch.full((RANK + 1,), float(RANK)).bfloat16())
    fit(model, FusedSGD([own, *model.parameters()], **HALF_WAY))
    assert torch.equal(local_weights(model), from_all_ranks(local_weights(model))[0])


def check_averaged_reshards_only_the_modules_of_its_own_parameters():
    ours, other = network(), network()
    for module in (ours[0], ours, other):
        fully_shard(module, mesh=MESH, reshard_after_forward=False)
    fit(ours, optimizer := FusedSGD(ours[0].parameters(), lr=0.5, ema_decay=0.9))
    with torch.no_grad():
        live = ours(X)
        other.unshard()
        gathered = [*other.parameters(), ours[2].weight]
        with optimizer.averaged():
            assert not torch.equal(ours(X), live)
        now = [*other.parameters(), ours[2].weight]
        assert list(map(id, now)) == list(map(id, gathered))
        assert torch.equal(ours(X), live)


def check_averaged_is_refused_under_zero():
    model = DistributedDataParallel(network())
    fit(model, optimizer := zero(model, ema_decay=0.9))
    with pytest.raises(RuntimeError, match="under ZeRO"), optimizer.optim.averaged():
        pass


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{FOLDER}/store-{RANKS}", timedelta(seconds=200), RANKS, RANK
    )
    MESH = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "parts"))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    print("checked", flush=True)
    dist.barrier()
    dist.destroy_process_group()
