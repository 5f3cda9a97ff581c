"""What each rank checks. test_ranks.py starts two and three of these."""

import copy
import io
import os
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close

from numbakern import Int8Linear, QuantizedWeight
from numbakern.moe import MoEFeedForward, shard_experts
from numbakern.moe.experts import Experts
from numbakern.moe.layer import Int8Experts
from numbakern.moe.reference import experts
from numbakern.optim import FusedAdamW, FusedRowwiseAdagrad, fuse, shards, step_in_backward
from numbakern.optim.checkpoint import LoadPlanner
from synthetic.weights import random_weight
from tests.support import expected_output, random_layer, torch_writes, worst_error

FOLDER, RANK, RANKS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
CLIP = {"lr": 0.01, "eps": 1e-3, "max_grad_norm": 0.1}
EVERYTHING = {"master_weights": True, "state_dtype": torch.int8, "ema_decay": 0.9}


def network(dtype=torch.float32):
    torch.manual_seed(0)  # 7 rows shard unevenly, and 1 leaves some ranks nothing
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).to(dtype)


def large_network(dtype):
    """All its weights but the first are large enough for 8-bit state. The last has one row."""
    torch.manual_seed(0)
    sizes = [(5, 301), (301, 17), (17, 4100), (4100, 1)]
    return nn.Sequential(*(nn.Linear(*pair, bias=pair[1] < 4096) for pair in sizes)).to(dtype)


def fsdp2(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (RANKS,)))


def sharded_network(dtype=torch.float32):
    return fsdp2(network(dtype))


def fit(model, optimizer, share=True, steps=range(4)):
    for step in steps:
        x = torch.randn(6, 5, generator=torch.Generator().manual_seed(step))
        x = (x.chunk(RANKS)[RANK] if share else x).to(next(model.parameters()).dtype)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def whole(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def assert_fused(optimizer):
    """One more step, in which torch's own operators write only the two numbers of a norm."""
    assert (written := torch_writes(optimizer.step)) <= {(2,), (1, 2)}, written


def check_against_one_process():
    alone = network()
    reference = FusedAdamW(alone.parameters(), **CLIP)
    fit(alone, reference, share=False)
    replicated = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    zero_model, sharded = nn.parallel.DistributedDataParallel(network()), sharded_network()
    zero = ZeroRedundancyOptimizer(
        zero_model.parameters(), FusedAdamW, shard_group=dist.group.WORLD, **CLIP
    )
    for model, optimizer in ((replicated, None), (zero_model, zero), (sharded, None)):
        optimizer = optimizer or FusedAdamW(model.parameters(), **CLIP)
        fit(model, optimizer)
        inner = getattr(optimizer, "optim", optimizer)
        assert_close((whole(model), inner.grad_norm), (whole(alone), reference.grad_norm))
        assert_fused(inner)
    zero.consolidate_state_dict()
    if RANK == 0:
        torch.save(zero.state_dict(), io.BytesIO())


def check_one_ranks_inf_skips_everywhere():
    model = sharded_network()
    optimizer, before = FusedAdamW(model.parameters(), skip_nonfinite=True), whole(model)
    model(torch.ones(1, 5)).sum().backward()
    if RANK == 1:
        model[0].weight.grad.to_local()[0, 0] = torch.inf
    optimizer.step()
    assert_close(whole(model), before, rtol=0, atol=0)


def check_stochastic_replicas_stay_equal():
    model = nn.parallel.DistributedDataParallel(network(torch.bfloat16))
    torch.manual_seed(RANK)
    fit(model, FusedAdamW(model.parameters(), stochastic_rounding=True))
    replicas = [None] * RANKS
    dist.all_gather_object(replicas, model.state_dict())
    assert_close(replicas[0], replicas[RANK], rtol=0, atol=0)


def check_stepping_in_backward_is_refused():
    with pytest.raises(ValueError, match="before FSDP reduces"):
        step_in_backward(FusedAdamW(sharded_network().parameters()))
    for option in (
        "bucket_cap_mb",
        "find_unused_parameters",
        "gradient_as_bucket_view",
        "static_graph",
    ):
        model = nn.parallel.DistributedDataParallel(network(), **{option: True})
        step_in_backward(FusedAdamW(model.parameters()))
        with pytest.raises(RuntimeError, match="before DistributedDataParallel averages"):
            model(torch.ones(1, 5)).sum().backward()
        assert_close(model.module.state_dict(), network().state_dict(), rtol=0, atol=0)


def given_gradients(model, optimizer, steps):
    from torch.distributed.tensor import distribute_tensor

    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape).to(param.dtype)
            is_sharded = hasattr(param, "placements")
            param.grad = (
                distribute_tensor(grad, param.device_mesh, param.placements) if is_sharded else grad
            )
        optimizer.step()
        optimizer.zero_grad()


def both_states(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def check_resuming_on_another_number_of_ranks():
    """Two ranks save after three steps; three ranks load that, and go on."""
    for name, (kind, options) in enumerate(
        [
            (FusedAdamW, {"master_weights": True}),
            (FusedAdamW, {"stochastic_rounding": True}),
            (FusedAdamW, EVERYTHING),
            (FusedRowwiseAdagrad, {"master_weights": True}),
        ]
    ):
        alone, model = large_network(torch.bfloat16), fsdp2(large_network(torch.bfloat16))
        reference, optimizer = (kind(m.parameters(), **options) for m in (alone, model))
        given_gradients(alone, reference, range(6))
        if RANKS == 2:
            given_gradients(model, optimizer, range(3))
        state = both_states(model, optimizer)
        (dcp.save if RANKS == 2 else dcp.load)(state, checkpoint_id=f"{FOLDER}/{name}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        given_gradients(model, optimizer, range(3, 6))
        assert_close(whole(model), whole(alone), rtol=0, atol=0)
        if options is not EVERYTHING:
            assert_fused(optimizer)
        else:
            x = torch.ones(1, 5, dtype=torch.bfloat16)
            with torch.no_grad():
                live = model(x)  # after which the root holds on to its gathered weights
                with optimizer.averaged(), reference.averaged():
                    assert torch.equal(model(x), alone(x))
                    assert not torch.equal(model(x), live)
                assert torch.equal(model(x), live)


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def check_a_full_state_dict_resumes_under_every_wrapper():
    """All ranks get one batch, since a new DDP sums three gradients in another order."""
    full = {"full_state_dict": True}
    broadcast = full | {"broadcast_from_rank0": True}
    masters = {"master_weights": True, "ema_decay": 0.9}
    ddp, original = nn.parallel.DistributedDataParallel, partial(fsdp1, use_orig_params=True)
    for wrap, how, options in [
        *((wrap, how, EVERYTHING) for wrap in (fsdp2, ddp) for how in (full, broadcast)),
        *((wrap, full, masters) for wrap in (fsdp2, fsdp1, original)),
        *((wrap, full, EVERYTHING) for wrap in (fsdp1, original)),
    ]:
        models = [wrap(large_network(torch.bfloat16)) for _ in range(2)]
        first, second = (FusedAdamW(model.parameters(), **options) for model in models)
        fit(models[0], first, share=False, steps=range(3))
        weights, state = copy.deepcopy(
            get_state_dict(models[0], first, options=StateDictOptions(**full))
        )
        if how is broadcast and RANK:
            weights, state = {}, {}
        set_model_state_dict(models[1], weights, options=StateDictOptions(**how))
        set_optimizer_state_dict(models[1], second, state, options=StateDictOptions(**how))
        for model, optimizer in zip(models, (first, second), strict=True):
            fit(model, optimizer, share=False, steps=range(3, 5))
        results = [
            [shards.local(optimizer.master_weight(param)) for param in model.parameters()]
            for model, optimizer in zip(models, (first, second), strict=True)
        ]
        # FSDP1 cuts blocks, so its 8-bit moments are coded again, within a code of what they were.
        is_exact = options is masters or wrap in (fsdp2, ddp)
        assert_close(*results, rtol=0, atol=0 if is_exact else 2 * 1e-3 / 8)


def check_zero_resumes():
    models = [nn.parallel.DistributedDataParallel(large_network(torch.bfloat16)) for _ in range(2)]
    first, second = (
        ZeroRedundancyOptimizer(m.parameters(), FusedAdamW, **EVERYTHING) for m in models
    )
    fit(models[0], first, share=False, steps=range(3))
    for rank in range(RANKS):
        first.consolidate_state_dict(rank)
        if rank == RANK:
            saved = copy.deepcopy(first.state_dict())
    second.load_state_dict(saved)
    models[1].load_state_dict(models[0].state_dict())
    for model, optimizer in zip(models, (first, second), strict=True):
        fit(model, optimizer, share=False, steps=range(3, 5))
    states = [optimizer.optim.state_dict()["state"] for optimizer in (first, second)]
    assert_close((whole(models[0]), states[0]), (whole(models[1]), states[1]), rtol=0, atol=0)


def check_torchs_sharded_checkpoint_loads_with_our_options():
    models, folder = (
        [fsdp2(large_network(torch.bfloat16)) for _ in range(2)],
        f"{FOLDER}/torch-{RANKS}",
    )
    theirs, ours = (
        torch.optim.AdamW(models[0].parameters()),
        FusedAdamW(models[1].parameters(), **EVERYTHING),
    )
    given_gradients(models[0], theirs, range(3))
    dcp.save(both_states(models[0], theirs), checkpoint_id=folder)
    dcp.load(state := both_states(models[1], ours), checkpoint_id=folder, planner=LoadPlanner())
    set_state_dict(
        models[1], ours, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    for model, optimizer in zip(models, (fuse(theirs, **EVERYTHING), ours), strict=True):
        given_gradients(model, optimizer, range(3, 5))
    assert_close(*map(whole, models), rtol=0, atol=0)


def check_shards_that_are_idle_in_turn():
    models = network(), sharded_network()
    for model in models:
        optimizer, params = FusedAdamW(model.parameters(), **CLIP), list(model.parameters())
        for step in range(8):
            for param in params:
                param.grad = None if param is params[step % 4] else param.detach() + 1
            optimizer.step()
    assert_close(*map(whole, models))


def check_sharded_experts():
    torch.manual_seed(0)
    original, x = random_layer(128, 301), torch.randn(5, 128, requires_grad=True)
    torch.save(original.state_dict(), path := f"{FOLDER}/layer-{RANKS}-{RANK}.pt")
    with torch.device("meta"):
        layer = MoEFeedForward(128, 301, 8, 2)
    layer.load_state_dict(torch.load(path, mmap=True), assign=True)
    assert shard_experts(layer, dist.group.WORLD) is layer
    held = [
        sum(t.untyped_storage().nbytes() for t in m.cond_ffn.state_dict().values())
        for m in (layer, original)
    ]
    assert held[0] <= 1.1 * held[1] / RANKS
    assert worst_error(layer(x), expected_output(original, x)) < 1e-5
    with torch.no_grad():
        assert worst_error(layer(x.bfloat16()), expected_output(original, x.bfloat16())) < 4e-3
    assert_close(layer.cond_ffn(x, layer.route(x)[0]), original.cond_ffn(x, layer.route(x)[0]))
    assert_close(
        *(torch.autograd.grad(m(x).square().sum(), (x, m.gate.weight)) for m in (layer, original)),
        rtol=1e-4,
        atol=1e-4,
    )
    threads = Path("/proc/self/task").glob("*/comm")
    sockets = [int(name.parent.name) for name in threads if "gloo_tcp" in name.read_text()]
    assert sys.platform != "linux" or {*map(os.sched_getscheduler, sockets)} == {os.SCHED_BATCH}
    with pytest.raises(ValueError, match="already sharded"):
        shard_experts(layer)


def check_data_parallel_int8_layers():
    torch.manual_seed(0)
    layer, x = random_layer(), torch.randn(5, 128)
    expected = torch.autograd.grad(layer(x).sum(), layer.gate.weight)[0]
    torch.nn.parallel.DistributedDataParallel(layer)(x).sum().backward()
    assert_close(layer.gate.weight.grad, expected)


def check_fully_shard_leaves_int8_layers_whole():
    from numbakern.integrations.transformers import quantize_model
    from synthetic.models import outputs, tiny_model

    torch.manual_seed(0)
    layers = nn.Sequential(Int8Linear.from_float(nn.Linear(128, 128)), random_layer())
    sharded, x = fully_shard(copy.deepcopy(layers)), torch.randn(5, 128)
    for one in (layers, sharded):
        one(x).square().sum().backward()
    assert_close(sharded[0].bias.grad.full_tensor(), layers[0].bias.grad)
    assert list(sharded.state_dict()) == list(layers.state_dict())
    assert torch.equal(sharded[1].cond_ffn.w2, layers[1].cond_ffn.w2)
    for is_tied in (False, True):
        model = quantize_model(tiny_model("gpt_oss", tie_word_embeddings=is_tied))
        sharded = fully_shard(copy.deepcopy(model))
        counts = [
            sum(isinstance(p, QuantizedWeight) for p in one.model.layers.parameters())
            for one in (sharded, model)
        ]
        assert counts[0] == counts[1] > 0
        assert (sharded.lm_head.weight is sharded.model.embed_tokens.weight) == is_tied
        assert_close(outputs(sharded), outputs(model), rtol=1e-4, atol=1e-4)


def check_a_sharded_model_with_biases():
    from numbakern.integrations.transformers import quantize_model, which_path
    from synthetic.models import outputs, tiny_model

    model = quantize_model(tiny_model("gpt_oss"))
    sharded = shard_experts(copy.deepcopy(model))
    assert_close(outputs(sharded), outputs(model), rtol=1e-4, atol=1e-4)
    with_shared = quantize_model(tiny_model("qwen2_moe"))
    expected = outputs(with_shared)
    assert_close(outputs(shard_experts(with_shared)), expected, rtol=1e-4, atol=1e-4)
    assert which_path(sharded) == which_path(with_shared) == "the native decoder"
    with pytest.raises(RuntimeError, match="save before sharding"):
        sharded.save_pretrained(f"{FOLDER}/sharded")


def check_ranks_that_disagree_all_raise():
    layer = random_layer(inner=160 + (RANK == 1))
    with pytest.raises(ValueError, match=r"rank 0 has .*160.* but rank 1 has .*161"):
        shard_experts(layer)
    assert layer.cond_ffn.shard is None


def check_sharded_formats():
    torch.manual_seed(0)
    shapes = {"Q4_K": (3, 96, 256), "MXFP4": (3, 256, 96), "Q8_0": (3, 96, 256)}
    weights, exact = zip(*(random_weight(k, *shape) for k, shape in shapes.items()), strict=True)
    rest = [None] * 3 + [torch.randn(shape[:2]) for shape in shapes.values()]
    layer = shard_experts(Int8Experts(Experts(*weights, *rest), activation_dtype=torch.int16))
    assert layer.w1.shape[1] == layer.w2.shape[2] == (64 if (RANK, RANKS) == (1, 2) else 32)
    x, routes = (
        torch.randn(5, 256, requires_grad=True),
        (torch.randint(3, (5, 2)), torch.rand(5, 2)),
    )
    y, expected = layer.weighted_sum(x, *routes), experts(x, *routes, Experts(*exact, *rest))
    assert worst_error(y, expected) < 2e-4
    grad, expected_grad = (torch.autograd.grad(out.sum(), x)[0] for out in (y, expected))
    assert worst_error(grad, expected_grad) < 2e-4
    narrow = Experts(weights[0], random_weight("Q8_0", 3, 256, 32)[0], None, None, None, None)
    with pytest.raises(ValueError, match="in blocks of 32, cannot feed"):
        shard_experts(Int8Experts(narrow._replace(w1=weights[0][:, :32])))


def lose_a_rank():
    layer = shard_experts(random_layer(), dist.new_group(timeout=timedelta(seconds=20)))
    with torch.no_grad():
        layer(torch.ones(1, 128))
        dist.barrier()
        if RANK == RANKS - 1:
            os._exit(0)
        start = time.monotonic()
        with pytest.raises(RuntimeError):
            layer(torch.ones(1, 128))
    assert time.monotonic() - start < 30


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{FOLDER}/store-{RANKS}", timedelta(seconds=200), RANKS, RANK
    )
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    print("checked", flush=True)
    lose_a_rank()
    os._exit(0)
