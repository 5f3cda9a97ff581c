"""Dense steps at every size, with 8-bit state, with the average, and of the newer rules."""

from functools import partial

import torch

from bench import peers
from numbakern.optim import FusedAdamW, FusedLion, FusedRMSprop
from numbakern.speedtest import optimizers as shared
from numbakern.speedtest.suites import count
from numbakern.speedtest.timing import OURS, Contender, Result, race, relative_error

ARGUMENTS = shared.RULES["AdamW"][1]
GRID = [  # tensors, and the elements of each
    *((1, 1 << power) for power in (10, 14, 17, 20, 23, 26)),
    *((tensors, 1 << 10) for tensors in (10, 100, 1000)),
    *((10, 1 << 14), (100, 1 << 14), (1000, 1 << 14), (1000, 1 << 16)),
]
CASES = {f"{tensors} x {count(size)}": [size] * tensors for tensors, size in GRID}
CASES["Linear(1000, 1000)"] = [1_000_000, 1000]
CACHED_ELEMENTS = 1 << 21  # whose weights, gradients and moments make 32 MB
LARGE = {"1 x 64M": [1 << 26], "200 x 64K": [1 << 16] * 200}
ONE_SMALL = (10_000, 30_000, 100_000)


def _adamw(params, kind=FusedAdamW, **options):
    return lambda: shared.stepping(kind(params, **ARGUMENTS, **options).step, params)


def _beside_torch(params, **options):
    return {
        OURS: _adamw(params, **options),
        "torch fused": _adamw(params, torch.optim.AdamW, fused=True),
    }


def sizes(suffix=""):
    for case, each in CASES.items():
        entrants = _beside_torch(shared.parameters(each))
        yield from race(f"AdamW beside torch{suffix}", case, sum(each), entrants, 0.7)
    for size in ONE_SMALL:
        entrants = peers.adamw_entrants(shared.parameters([size]))
        entrants = {name: entrants[name] for name in (OURS, "DeepSpeed")}
        for result in race(f"AdamW on one small tensor{suffix}", f"{size:,}", size, entrants, 0.7):
            if suffix and result.contender == "DeepSpeed" and result.seconds:
                result.note = "not limited"  # it is built for the whole CPU
            yield result


def _bitsandbytes(params):
    from bitsandbytes.optim import AdamW8bit

    return _adamw(params, AdamW8bit)()


def narrow(suffix=""):
    for case, each in LARGE.items():
        run = partial(race, f"AdamW in fewer bits{suffix}", size=sum(each), seconds=1.5)
        params = shared.parameters(each, torch.bfloat16)
        yield from run(f"bf16, {case}", entrants=_beside_torch(params) | shared.limits(params, 2))
        params = shared.parameters(each)
        entrants = _beside_torch(params, state_dtype=torch.bfloat16)
        entrants |= shared.limits(params, 1)  # as many bytes as two moments in bf16
        yield from run(f"bf16 moments, {case}", entrants=entrants)
        entrants = _beside_torch(params, state_dtype=torch.int8)
        entrants["bitsandbytes"] = partial(_bitsandbytes, params)
        yield from run(f"8-bit state, {case}", entrants=entrants)


def state_size():
    import transformers

    params = list(transformers.GPT2LMHeadModel(transformers.GPT2Config()).parameters())
    for param in params:
        param.grad = torch.zeros_like(param)
    (optimizer := FusedAdamW(params, state_dtype=torch.int8)).step()
    size = sum(param.numel() for param in params)
    held = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    yield Result("8-bit state, bytes a parameter", "GPT-2", size, OURS, value=held / size)


def _first_step(step, params, direction):
    """A contender whose first step, at a rate of 0.001, must be `direction` of the gradient."""

    def error():
        before = params[0][:4096].detach().double()
        step()
        return relative_error(
            params[0][:4096].detach(), before - 1e-3 * direction(params[0].grad[:4096])
        )

    return Contender(lambda _: step(), error)


def _torchs_average(params):
    optimizer = torch.optim.AdamW(params, fused=True, **ARGUMENTS)
    averages, move = (
        [p.detach().clone() for p in params],
        torch.optim.swa_utils.get_ema_multi_avg_fn(),
    )
    return shared.stepping(lambda: (optimizer.step(), move(averages, params, None)), params)


def rules(suffix=""):
    for case, each in LARGE.items():
        params = shared.parameters(each)

        def of(kind, direction, params=params, **options):
            return lambda: _first_step(kind(params, 1e-3, **options).step, params, direction)

        def rms(g):
            return g / (0.1 * g.abs() + 1e-8)

        for name, slots, entrants in (
            (
                "AdamW with the average",
                3,
                {OURS: _adamw(params, ema_decay=0.999), "torch": partial(_torchs_average, params)},
            ),
            ("Lion", 1, {OURS: of(FusedLion, torch.sign)}),
            ("RMSprop", 1, {OURS: of(FusedRMSprop, rms), "torch": of(torch.optim.RMSprop, rms)}),
        ):
            entrants |= shared.limits(params, slots)
            yield from race(f"More rules{suffix}", f"{name}, {case}", sum(each), entrants, 1.5)
