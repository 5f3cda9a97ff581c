"""Optimizer steps beside every peer, the options, and whole training iterations."""

import copy
import itertools
import statistics
import time
from functools import partial

import torch
from torch.nn.functional import mse_loss

from bench import peers
from numbakern.optim import FusedAdamW, step_in_backward
from numbakern.speedtest import optimizers as shared
from numbakern.speedtest.suites import BY_SIZE, BY_TENSORS, optimizer_race
from numbakern.speedtest.timing import OURS, Contender, Result, race

ARGUMENTS = shared.RULES["AdamW"][1]
TARGET_CASES = [(1, 1 << 26), (200, 1 << 16), (1000, 1 << 10)]


def adamw():
    run = partial(optimizer_race, seconds=1, entrants=peers.adamw_entrants)
    for dtype in (torch.float32, torch.bfloat16):
        for case in TARGET_CASES:
            yield from run("AdamW", *case, dtype=dtype)()
    for size in (1 << 10, 1 << 15, 1 << 20, 1 << 24, 250 << 20):
        yield from run(BY_SIZE, 1, size)()
    for tensors in (1, 10, 100, 1000):
        yield from run(BY_TENSORS, tensors, 1 << 14)()


def _ours(params, **options):
    clip = options.get("max_grad_norm")
    return lambda: shared.stepping(
        FusedAdamW(params, **ARGUMENTS, **options).step, params, clip=clip
    )


def _fused(params):
    return lambda: shared.stepping(torch.optim.AdamW(params, fused=True, **ARGUMENTS).step, params)


def _torch_master_weights(params):
    masters = [param.detach().float() for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, fused=True, **ARGUMENTS)

    @torch.no_grad()
    def step():
        torch._foreach_copy_([m.grad for m in masters], [p.grad for p in params])
        optimizer.step()
        torch._foreach_copy_(params, masters)

    return shared.stepping(step, params)


def _with_denormal_moments(params):
    """As after a long run of zero gradients."""
    params = [param.detach().clone() for param in params]
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer = FusedAdamW(params, **ARGUMENTS)
    optimizer.step()
    for state in optimizer.state.values():
        state["exp_avg"].fill_(1e-44)
        state["exp_avg_sq"].fill_(1e-43)
    return Contender(lambda _: optimizer.step())


def _with_one_idle(kind, params):
    """Another tensor has no gradient at each step, as an expert that no token chose."""
    optimizer, turns = kind(params, **ARGUMENTS), itertools.cycle(params)
    optimizer.step()

    def run(_):
        param = next(turns)
        grad, param.grad = param.grad, None
        optimizer.step()
        param.grad = grad

    return Contender(run)


def _torch_clipping(params):
    optimizer = torch.optim.AdamW(params, fused=True, **ARGUMENTS)
    return shared.stepping(
        lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step()), params, clip=1.0
    )


def _gpt2_sizes():
    d = 768
    block = [d, d, 3 * d * d, 3 * d, d * d, d, d, d, 4 * d * d, 4 * d, 4 * d * d, d]
    return [50257 * d, 1024 * d, *block * 12, d, d]


def options():
    sizes = _gpt2_sizes()

    def run(case, entrants):
        return race("Options on GPT-2", case, sum(sizes), entrants, 1.5)

    params = shared.parameters(sizes)
    yield from run(
        "bf16 moments",
        {OURS: _ours(params, state_dtype=torch.bfloat16), "torch fused": _fused(params)},
    )
    yield from run(
        "denormal moments",
        {OURS: partial(_with_denormal_moments, params), "normal moments": _ours(params)},
    )
    for rule in ("SGD", "Adagrad"):
        yield from run(rule, shared.entrants(params, rule, default_loop=False))
        small = shared.entrants(shared.parameters([1024] * 1000), rule, default_loop=False)
        yield from race("Small tensors", rule, 1000, small, 1)
    experts = shared.parameters([1024] * 1000)
    idle = {
        OURS: partial(_with_one_idle, FusedAdamW, experts),
        "none idle": _ours(experts),
        "torch fused": partial(_with_one_idle, partial(torch.optim.AdamW, fused=True), experts),
    }
    yield from race("Small tensors", "AdamW, one idle in turn", 1000, idle, 1)
    yield from run(
        "clipping",
        {
            OURS: _ours(params, max_grad_norm=1.0),
            "torch clip and fused": partial(_torch_clipping, params),
        },
    )
    params = shared.parameters(sizes, torch.bfloat16)
    yield from run(
        "master weights",
        {
            OURS: _ours(params, master_weights=True),
            "torch recipe": partial(_torch_master_weights, params),
        },
    )
    yield from run(
        "stochastic rounding",
        {OURS: _ours(params, stochastic_rounding=True), "plain bf16": _ours(params)},
    )


def _models():
    import transformers

    x, y = torch.randn(2, 1000, 1000)
    yield (
        "Linear(1000, 1000), batch 1,000",
        torch.nn.Linear(1000, 1000),
        lambda m: mse_loss(m(x), y),
    )
    images, labels = torch.randn(4, 3, 224, 224), torch.arange(4)
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    yield "ResNet-50, batch 4", resnet, lambda m: m(images, labels=labels).loss
    ids = torch.randint(50257, (1, 128))
    yield (
        "GPT-2, 128 tokens",
        transformers.GPT2LMHeadModel(transformers.GPT2Config()),
        lambda m: m(ids, labels=ids).loss,
    )


def _iteration(model, loss, step_times, kind, wrap=None):
    model = copy.deepcopy(model)
    optimizer = kind(model.parameters(), lr=1e-5)
    step = peers.compiled_step(optimizer) if wrap is torch.compile else optimizer.step
    if wrap is step_in_backward:
        step_in_backward(optimizer)

    def run(_):
        loss(model).backward()
        start = time.perf_counter()
        step()
        step_times.append(time.perf_counter() - start)
        optimizer.zero_grad()

    return Contender(run)


def _peak_bytes(contender):
    """The most that torch has allocated at once during an iteration, beyond weights and state."""
    contender.run(0)
    with torch.profiler.profile(profile_memory=True) as profile:
        contender.run(0)
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return float(
        torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())])
        .cumsum(0)
        .max()
    )


def iterations():
    set_ups = {
        OURS: [FusedAdamW],
        f"{OURS}, in backward": [FusedAdamW, step_in_backward],
        "torch fused": [partial(torch.optim.AdamW, fused=True)],
        "torch default": [torch.optim.AdamW],
        "torch.compile": [torch.optim.AdamW, torch.compile],
    }
    for name, model, loss in _models():
        steps = {contender: [] for contender in set_ups}
        entrants = {
            contender: partial(_iteration, model, loss, steps[contender], *set_up)
            for contender, set_up in set_ups.items()
        }
        size = sum(param.numel() for param in model.parameters())
        yield from race("Training iteration", name, size, entrants, 12)
        for contender, times in steps.items():
            if times and step_in_backward not in set_ups[contender]:
                yield Result("The step within it", name, size, contender, statistics.median(times))
    for contender in (OURS, f"{OURS}, in backward"):
        peak = _peak_bytes(entrants[contender]())
        yield Result(
            "Iteration's peak over the gradients' size",
            name,
            size,
            contender,
            value=peak / (4 * size),
        )
