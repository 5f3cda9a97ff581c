import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from numbakern import lang
from numbakern.optim import (
    FusedAdagrad,
    FusedLion,
    FusedRowwiseAdagrad,
    FusedSGD,
    FusedSparseAdam,
    fuse,
    step_in_backward,
)
from numbakern.optim.step import plan
from tests.optim.test_blocks import assert_within_a_code, decoded
from tests.optim.test_properties import LAYOUT, LAYOUTS
from tests.optim.test_rules import Subclass
from tests.support import parameter, torch_writes, twins

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")
BF16 = torch.bfloat16


def lookups(param, count, dims=1):
    """Skewed, with repeats. The values are small whole numbers, so that any order sums alike."""
    sizes = torch.tensor(param.shape[:dims])[:, None]
    indices = (torch.rand(dims, count) ** 3 * sizes).long()
    values = torch.randint(-8, 9, (count, *param.shape[dims:])).to(param.dtype)
    return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True)


def train_sparsely(optimizer, steps, first=0, count=500):
    for step in range(first, first + steps):
        torch.manual_seed(step)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = lookups(param, count)
        optimizer.step()


@given(
    optimizer=st.sampled_from(
        [
            (FusedSparseAdam, {"betas": (0.8, 0.9), "eps": 0.1}),
            (FusedAdagrad, {"lr_decay": 0.3, "initial_accumulator_value": 0.5}),
            (FusedSGD, {}),
            (FusedSGD, {"momentum": 0.9, "dampening": 0.5}),
            (FusedSGD, {"momentum": 0.5, "nesterov": True}),
        ]
    ),
    tables=st.lists(
        st.tuples(
            st.sampled_from([(1, 1), (7,), (50, 3), (3000, 64), (9, 4, 25)]),
            st.sampled_from(["contiguous"] * 3 + list(LAYOUTS)),
            st.integers(1, 2),
        ),
        min_size=1,
        max_size=3,
    ),
    counts=st.lists(st.sampled_from([None, 0, 1, 40, 9000]), min_size=5, max_size=5),
    maximize=st.booleans(),
    seed=st.integers(0, 99),
)
def test_steps_match_torch_in_float64(optimizer, tables, counts, maximize, seed):
    torch.manual_seed(seed)
    kind, arguments = optimizer[0], optimizer[1] | {"lr": 2.0**-10, "maximize": maximize}
    params = [LAYOUTS[layout](torch.randn(shape)) for shape, layout, _ in tables]
    exact = [param.double().contiguous() for param in params]
    ours, theirs = kind(params, **arguments), kind._torch_class(exact, **arguments)
    for step in range(4):
        for n, (param, twin) in enumerate(zip(params, exact, strict=True)):
            count, dims = counts[(step + n) % 5], min(tables[n][2], param.dim())
            param.grad = None if count is None else lookups(param, count, dims)
            twin.grad = None if count is None else param.grad.double().coalesce()
        ours.step()
        theirs.step()
    assert_close(params, [twin.float() for twin in exact])
    for param, twin in zip(params, exact, strict=True):
        assert ours.state[param].keys() == theirs.state[twin].keys()
        for key, value in theirs.state[twin].items():
            expected = torch.as_tensor(value).to_dense().float()
            assert_close(ours.state[param][key], expected, rtol=1e-5, atol=1e-4)


def recommender():
    torch.manual_seed(0)
    tables = torch.nn.Embedding(90, 8, 0, sparse=True), torch.nn.EmbeddingBag(70, 8, sparse=True)
    return torch.nn.ModuleList([*tables, torch.nn.Linear(8, 1)])


def backward(model, step):
    ids = torch.randint(70, (32, 5), generator=torch.Generator().manual_seed(step))
    model[2](model[0](ids[:, 0]) * model[1](ids)).square().mean().backward()


def test_one_optimizer_serves_a_model_and_clips_all_its_gradients_together(monkeypatch):
    ours, theirs = recommender(), recommender()
    optimizer = FusedSparseAdam(ours.parameters(), 0.01, max_grad_norm=0.05)
    pair = (
        torch.optim.SparseAdam(theirs[:2].parameters(), 0.01),
        torch.optim.Adam(theirs[2].parameters(), 0.01),
    )
    for step in range(5):
        if step == 2:
            monkeypatch.setattr(plan, "examine", None)  # the plan holds from here on
        for model in (ours, theirs):
            model.zero_grad()
            backward(model, step)
        optimizer.step()
        norm = torch.cat([p.grad.to_dense().flatten() for p in theirs.parameters()]).norm()
        for param in theirs.parameters():
            param.grad *= 0.05 / norm
        [part.step() for part in pair]
        assert_close((ours.state_dict(), optimizer.grad_norm), (theirs.state_dict(), norm))
    assert not torch_writes(optimizer.step)


def test_fuse_and_torchs_loader_carry_sparse_adams_state_and_it_steps_in_backward():
    models = recommender(), recommender()
    ours, theirs = (torch.optim.SparseAdam(model[:2].parameters(), 0.01) for model in models)
    for step in range(6):
        if step == 2:
            handle = step_in_backward(fuse(ours))
        if step == 4:
            handle.remove()
            saved, ours = ours.state_dict(), torch.optim.SparseAdam(models[0][:2].parameters())
            ours.load_state_dict(saved)
        for model, optimizer in zip(models, (ours, theirs), strict=True):
            model.zero_grad()
            backward(model, step)
            optimizer.step()
    assert_close(*(model.state_dict() for model in models))


def test_sgd_takes_over_torchs_sparse_momentum():
    params = [parameter(30, 4)]
    copies = twins(params)
    ours, theirs = (torch.optim.SGD(p, lr=0.01, momentum=0.9) for p in (params, copies))
    train_sparsely(ours, 2)
    train_sparsely(fuse(ours), 2, first=2)
    train_sparsely(theirs, 4)
    assert_close(params, copies)


def test_the_bits_are_the_same_at_any_thread_count(set_threads):
    start, grad, results = parameter(5000, 40), lookups(torch.empty(5000, 40), 70_000), []
    grad._values().normal_()
    for threads in (1, 2, 5):
        set_threads(threads)
        param = start.detach().clone()
        param.grad = grad
        (optimizer := FusedSparseAdam([param], max_grad_norm=1.0)).step()
        results.append((param, optimizer.state[param], optimizer.grad_norm))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("index", [-1, 20, 1 << 40])
@pytest.mark.parametrize("how", ["in place", "through a copy", "momentum", "two dimensions"])
def test_an_index_out_of_range_is_named_and_nothing_changes(index, how):
    table = torch.randn(4, 20).T if how == "through a copy" else torch.randn(20, 4)
    params = [parameter(5), parameter(9, 2), table]
    optimizer = FusedSGD(params, momentum=0.9 * (how == "momentum"))
    for param in params[1:]:
        param.grad = lookups(param, 9000, 1 + (how == "two dimensions"))
    optimizer.step()
    before = copy.deepcopy(([p.detach() for p in params], optimizer.state_dict()["state"]))
    table.grad._indices()[0, 8000] = index
    with pytest.raises(IndexError, match=f"index 8000 of the sparse .* parameter 2 is {index}"):
        optimizer.step()
    assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_values_that_are_expanded_or_are_the_weights_themselves():
    table = torch.arange(4.0)[:, None].repeat(1, 3)
    optimizer, indices = FusedSGD([table], lr=1), torch.tensor([[3, 2, 1, 0]])
    for values in (torch.ones(()).expand(4, 3), table.detach()):
        table.grad = torch.sparse_coo_tensor(indices, values, (4, 3))
        optimizer.step()
    assert table[:, 0].tolist() == [-3, -1, 1, 3]


def test_a_nonfinite_row_skips_the_step():
    param = parameter(20, 4)
    param.grad, before = lookups(param, 30), param.detach().clone()
    param.grad._values()[7, 1] = torch.inf
    (optimizer := FusedSparseAdam([param], skip_nonfinite=True)).step()
    assert torch.equal(param, before) and not optimizer.state


def test_a_bfloat16_tables_master_equals_the_float32_run():
    narrow = parameter(300, 40, dtype=BF16)
    wide = narrow.detach().float()
    train_sparsely(optimizer := FusedSparseAdam([narrow], master_weights=True), 9)
    train_sparsely(FusedSparseAdam([wide]), 9)
    assert torch.equal(optimizer.master_weight(narrow), wide)


def test_stochastic_rounding_moves_the_rows_that_were_looked_up_without_bias():
    param = parameter(4, 20_000, dtype=BF16, value=1.0)
    param.grad = torch.sparse_coo_tensor([[2, 2]], torch.ones(2, 20_000, dtype=BF16), param.shape)
    optimizer = FusedSGD([param], lr=5e-4, stochastic_rounding=True)
    for _ in range(100):
        optimizer.step()
    assert param.double().mean(1).tolist() == pytest.approx([1, 1, 0.9, 1], abs=5e-4)


def test_8_bit_state_changes_only_in_the_rows_that_were_looked_up():
    param = parameter(40, 300)
    exact = param.detach().double()
    ours, theirs = FusedSparseAdam([param], state_dtype=torch.int8), torch.optim.SparseAdam([exact])
    for _ in range(4):
        param.grad = lookups(param, 25)
        exact.grad, before = param.grad.double(), copy.deepcopy(ours.state.get(param, {}))
        ours.step()
        theirs.step()
        assert_close(param, exact.float())
        idle = torch.ones(40, dtype=torch.bool).index_fill(0, param.grad._indices()[0], False)
        assert all(
            torch.equal(x[idle], ours.state[param][k][idle]) for k, x in before.items() if x.dim()
        )
        for slot in ("exp_avg", "exp_avg_sq"):
            assert_within_a_code(ours.state[param], slot, theirs.state[exact][slot])
            theirs.state[exact][slot].copy_(decoded(ours.state[param], slot))


@given(
    shape=st.sampled_from([(9,), (50, 3), (300, 64), (3, 5000), (9, 4, 25)]),
    layout=LAYOUT,
    is_sparse=st.booleans(),
    in_torch=st.booleans(),
    decay=st.sampled_from([0, 0.1]),
)
def test_rowwise_adagrad_follows_fbgemms_formula(shape, layout, is_sparse, in_torch, decay):
    torch.manual_seed(0)
    param = LAYOUTS[layout](torch.randn(shape))
    weights, sums = (
        param.double().reshape(len(param), -1),
        torch.zeros(len(param), dtype=torch.float64),
    )
    param = param.clone().as_subclass(Subclass) if in_torch else param
    optimizer = FusedRowwiseAdagrad([param], lr=0.1, eps=0.01, weight_decay=decay)
    for _ in range(3):
        grad = lookups(torch.empty(shape), 20)
        param.grad = grad if is_sparse else grad.to_dense()
        optimizer.step()
        rows = grad._indices().unique() if is_sparse else slice(None)
        g = grad.to_dense().view(weights.shape)[rows] + decay * weights[rows]
        sums[rows] += g.square().mean(1)
        weights[rows] -= 0.1 / (sums[rows, None].sqrt() + 0.01) * g
    results = [x.as_subclass(torch.Tensor) for x in (param, optimizer.state[param]["row_sum"])]
    assert_close(results, [weights.view(shape).float(), sums.float()])


def test_rowwise_adagrad_resumes_with_master_weights_and_an_average():
    options = {"master_weights": True, "ema_decay": 0.5, "state_dtype": torch.int8}
    whole = parameter(300, 40, dtype=BF16)
    (resumed,) = twins([whole])
    train_sparsely(unbroken := FusedRowwiseAdagrad([whole], **options), 6)
    train_sparsely(first := FusedRowwiseAdagrad([resumed], **options), 3)
    (second := FusedRowwiseAdagrad([resumed])).load_state_dict(first.state_dict())
    train_sparsely(second, 3, first=3)
    assert_close((resumed, second.state[resumed]), (whole, unbroken.state[whole]), rtol=0, atol=0)


def test_a_users_rule_takes_sparse_gradients_only_if_it_says_so():
    class Counting(lang.Optimizer):
        rule = sparse_rule = staticmethod(lambda p, g, state, h: p + 1 + g)

    param = torch.zeros(3, 1)
    param.grad = torch.sparse_coo_tensor([[2, 2]], [[5.0], [7.0]], (3, 1))
    with pytest.raises(RuntimeError, match="Lion does not support sparse"):
        FusedLion([param]).step()
    Counting([param], {}).step()
    assert param.flatten().tolist() == [0, 0, 13]
    Counting.sparse_rule = FusedLion.rule
    with pytest.raises(TypeError, match="give both the same"):
        Counting([param], {"lr": 1, "betas": (0, 0), "weight_decay": 0}).step()


@pytest.mark.parametrize(
    ("kind", "shape", "dims", "arguments", "message"),
    [
        (FusedSGD, (9, 4), 1, {"weight_decay": 0.1}, "weight_decay is not compatible"),
        (FusedAdagrad, (9, 4), 1, {"weight_decay": 0.1}, "weight_decay is not compatible"),
        (FusedRowwiseAdagrad, (9, 4), 2, {}, "need whole rows"),
        (FusedSparseAdam, (5000,), 1, {"state_dtype": torch.int8}, "parts of 8-bit blocks"),
    ],
)
def test_what_cannot_work_is_refused(kind, shape, dims, arguments, message):
    param = parameter(*shape)
    param.grad = lookups(param, 5, dims)
    with pytest.raises((RuntimeError, ValueError), match=message):
        kind([param], **arguments).step()
