import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numbakern.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedSGD
from numbakern.optim.reference import Reference
from numbakern.optim.step.batch import MIN_TASK_ELEMENTS
from tests.support import parameter, twins

pytestmark = pytest.mark.usefixtures("backend")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SHAPES = [(), (0,), (4, 0), (1,), (63,), (4, 5), (2, 3, 4, 5), (65, 64), (3, 11_000)]
COMMON = {
    "lr": st.sampled_from([0, 1e-3, 0.1, torch.tensor(0.0625)]),
    "weight_decay": st.sampled_from([0, 0.1]),
    "maximize": st.booleans(),
}
ADAM = {
    "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5)]),
    "eps": st.sampled_from([1e-8, 0.1]),
    "amsgrad": st.booleans(),
}
MOMENTA = [
    {},
    {"momentum": 0.9, "dampening": 0.3},
    {"momentum": 0.5, "nesterov": True},
    {"dampening": 0.5},
]
ADAGRAD = {
    "lr_decay": st.sampled_from([0, 0.3]),
    "initial_accumulator_value": st.sampled_from([0, 0.5]),
}
OPTIMIZERS = st.one_of(
    st.tuples(
        st.just(FusedAdam), st.fixed_dictionaries(ADAM | {"decoupled_weight_decay": st.booleans()})
    ),
    st.tuples(st.just(FusedAdamW), st.fixed_dictionaries(ADAM)),
    st.tuples(st.just(FusedSGD), st.sampled_from(MOMENTA)),
    st.tuples(st.just(FusedAdagrad), st.fixed_dictionaries(ADAGRAD)),
)


def reversed_layout(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "reversed": reversed_layout,
    "gaps": lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
    "negated": lambda tensor: (-tensor)._neg_view(),
}
LAYOUT = st.sampled_from(list(LAYOUTS))


@given(
    optimizer=OPTIMIZERS,
    common=st.fixed_dictionaries(COMMON),
    dtype=st.sampled_from(DTYPES),
    tensors=st.lists(st.tuples(st.sampled_from(SHAPES), LAYOUT, LAYOUT), min_size=1, max_size=4),
    seed=st.integers(0, 99),
)
def test_each_step_matches_torch_in_float64(optimizer, common, dtype, tensors, seed):
    torch.manual_seed(seed)
    kind, arguments = optimizer[0], optimizer[1] | common
    params = [
        LAYOUTS[layout](torch.randn(shape).clamp(-3, 3).to(dtype)) for shape, layout, _ in tensors
    ]
    ours, reference = kind(params, **arguments), Reference(kind._torch_class, params, **arguments)
    # One rounding on store, and a few roundings of the maths on terms of up to about ten.
    maths = torch.finfo(torch.float64 if dtype is torch.float64 else torch.float32).eps
    if isinstance(common["lr"], torch.Tensor):
        maths = max(maths, 2.0**-23)  # torch then works out its step size in float32
    for step in range(3):
        for param, (shape, _, layout) in zip(params, tensors, strict=True):
            grad = torch.randn(shape).to(dtype)
            grad += grad.sign()  # so that decay cannot cancel it, and leave its sign to rounding
            param.grad = LAYOUTS[layout if step != 1 else "contiguous"](grad)
        reference.step()
        ours.step()
        for param, exact in zip(params, reference.params, strict=True):
            state, exact_state = ours.state.get(param, {}), reference.optimizer.state.get(exact, {})
            assert state.keys() == exact_state.keys()
            for value, wanted in (
                (param, exact),
                *((state[key], exact_state[key]) for key in state),
            ):
                rtol = torch.finfo(value.dtype).eps + 4 * maths
                torch.testing.assert_close(
                    value.to(wanted.dtype), wanted, rtol=rtol, atol=20 * maths
                )
                wanted.copy_(value)  # so that each step is judged alone


@pytest.mark.parametrize("dtype", DTYPES)
def test_body_and_tail_compute_the_same_bits(dtype):
    sizes = [1, 63, 64, 65, MIN_TASK_ELEMENTS - 1, MIN_TASK_ELEMENTS + 1, (1 << 18) + 1]
    params = [parameter(size, dtype=dtype, value=0.7, grad=0.3) for size in sizes]
    optimizer = FusedAdamW(params, lr=0.1)
    for _ in range(3):
        optimizer.step()
    assert torch.cat(params).unique().tolist() == pytest.approx([0.398], abs=0.01)


def master(optimizer, param):
    state = optimizer.state[param]
    if param.dtype is torch.float16:
        return state["master_copy"]
    return (param.detach().float().view(torch.int32) + state["master_low_bits"]).view(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "arguments"), [(FusedAdamW, {}), (FusedSGD, {"momentum": 0.9}), (FusedAdagrad, {})]
)
def test_the_master_equals_the_float32_run(kind, arguments, dtype):
    narrow = parameter(200_003, dtype=dtype)
    wide = torch.nn.Parameter(narrow.detach().float())
    ours = kind([narrow], lr=0.01, master_weights=True, **arguments)
    theirs = kind([wide], lr=0.01, **arguments)
    for _ in range(5):
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        ours.step()
        theirs.step()
    assert torch.equal(master(ours, narrow), wide)
    assert (
        (narrow - wide).abs() <= torch.finfo(dtype).eps / 2 * (wide.abs() + torch.finfo(dtype).tiny)
    ).all()


def test_stochastic_rounding_is_unbiased_and_the_same_at_any_thread_count(set_threads):
    start, results = [parameter(100_001, dtype=torch.bfloat16, value=1.0, grad=1.0)], []
    for threads in (1, 5):
        set_threads(threads)
        (param,) = twins(start)
        optimizer = FusedAdam([param], lr=1e-3, stochastic_rounding=True)
        for _ in range(100):
            optimizer.step()
        results.append(param.detach().double())
    assert torch.equal(*results)
    assert results[0].mean().item() == pytest.approx(0.9, abs=5e-4)
    assert optimizer.state[param]["exp_avg_sq"].double().mean().item() == pytest.approx(
        1 - 0.999**100, rel=2e-3
    )
    # Independent roundings of 0.256 of a step spread as a binomial, and neighbours share nothing.
    assert results[0].std().item() == pytest.approx((100 * 0.256 * 0.744) ** 0.5 / 256, rel=0.05)
    for lag in (1, 2, 16, 32):
        assert abs(torch.corrcoef(torch.stack([results[0][lag:], results[0][:-lag]]))[0, 1]) < 0.02


@given(
    shapes=st.lists(st.sampled_from(SHAPES), min_size=1, max_size=5),
    dtype=st.sampled_from(DTYPES),
    layout=LAYOUT,
)
def test_the_norm_matches_float64(shapes, dtype, layout):
    params = [parameter(*shape, dtype=dtype) for shape in shapes]
    params[0].grad = LAYOUTS[layout](params[0].grad)
    optimizer = FusedSGD(params, max_grad_norm=1.0)
    optimizer.step()
    exact = torch.cat([param.grad.double().flatten() for param in params]).norm()
    assert optimizer.grad_norm.item() == pytest.approx(exact.item(), rel=1e-7)
