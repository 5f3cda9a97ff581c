"""`QuantizedWeight` behaves as its float tensor, and expands only where it says so."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional

from numbakern import QuantizedWeight
from synthetic.weights import random_stored, random_weight
from tests.support import worst_error

BOUND = 1e-4  # activations are rounded to 1 / 65534 of their group's largest
PRODUCTS = {
    "mm": lambda w, x: torch.mm(x, w.t()),
    "addmm": lambda w, x: torch.addmm(x[:, :96], x, w.T, beta=0.5, alpha=2),
    "addmm_": lambda w, x: x[:, :96].clone().addmm_(x, w.T),
    "einsum": lambda w, x: torch.einsum("vd, ...d -> ...v", w, x),
    "linear": lambda w, x: functional.linear(x, w),
    "bias": lambda w, x: functional.linear(x, weight=w, bias=torch.arange(96.0).to(x.dtype) / 96),
    "transposed": lambda w, x: x @ w.T,
    "t": lambda w, x: torch.matmul(x, w.t()),
    "as it is": lambda w, x: x[:, :96] @ w,
    "on the left": lambda w, x: (w @ x.T).T,
    "a vector": lambda w, x: w @ x[0],
    "converted": lambda w, x: x @ w.to(torch.bfloat16 if x.itemsize == 4 else x.dtype).mT,
    "detached": lambda w, x: functional.linear(x, w.detach().data.contiguous().to("cpu")),
}
MODES = [torch.enable_grad, torch.inference_mode]


@pytest.fixture
def unexpanded(monkeypatch):
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda _: pytest.fail("it was expanded"))


def pair(name="Q8_0", ordered=False):
    orders = {"row_order": torch.randperm(96), "column_order": torch.randperm(256)}
    weight, exact = random_weight(
        name, 96, 256, activation_dtype=torch.int16, **orders if ordered else {}
    )
    return weight, exact[orders["row_order"]][:, orders["column_order"]] if ordered else exact


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("name", ["Q8_0", "int8"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_products_and_gradients_expand_nothing(product, name, ordered, unexpanded):
    (weight, exact), x = pair(name, ordered), torch.randn(5, 256, requires_grad=True)
    y, expected = PRODUCTS[product](weight, x), PRODUCTS[product](exact, x.double())
    assert worst_error(y, expected) < BOUND
    with torch.inference_mode():
        assert torch.equal(PRODUCTS[product](weight, x), y)
    upstream = torch.randn_like(y)
    grads = [torch.autograd.grad((out * upstream).sum(), x)[0].flatten() for out in (y, expected)]
    # Only that of x @ W is a forward product, of 16 bits.
    assert worst_error(*grads) < (BOUND if product == "as it is" else 1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["Q8_0", "int8"])
def test_rows_are_read_alone(name, mode, unexpanded):
    (weight, exact), x, ids = pair(name), torch.randn(5, 256), torch.tensor([[95, 0, 7]])
    with mode():
        assert torch.equal(functional.embedding(ids, weight), exact[ids].float())
        assert torch.equal(weight[-1], exact[-1].float())
        assert torch.equal(weight[-ids], exact[-ids].float())
        assert torch.equal(weight.index_select(0, ids[0]), exact[ids[0]].float())
        for rows in (slice(7, 50), slice(90, 200), slice(1, None, 2)):
            assert worst_error(x @ weight[rows].T, x.double() @ exact[rows].T) < BOUND
        assert (weight.numel(), weight.T.shape) == (96 * 256, (256, 96))
    with pytest.raises(IndexError, match="96 is outside"):
        functional.embedding(ids + 1, weight)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ordered", [False, True])
def test_anything_else_sees_the_float_values(ordered, mode):
    weight, exact = pair(ordered=ordered)
    for use in (
        lambda w: w * 2,
        lambda w: w.T[3:9] + 0,
        lambda w: w[8:40] + 0,
        lambda w: w[:, 5].abs(),
        lambda w: w[torch.tensor([4, 2])],
        lambda w: w.reshape(-1)[::7] + 0,
        lambda w: w.clone().add_(1),
        lambda w: torch.cat([w, w]),
        lambda w: torch.tensor(w[2].tolist()),
        lambda w: functional.embedding(torch.tensor([3]), w),
    ):
        with mode():
            assert torch.equal(use(weight), use(exact.float()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_are_refused_also_through_views(mode):
    weight, exact = pair()
    for write in (
        lambda: weight.add_(1),
        lambda: weight.data.copy_(exact),
        lambda: weight.copy_(pair()[0]),
        lambda: weight.T.mul_(2),
        lambda: weight[0].zero_(),
        lambda: weight.view(-1)[:4].fill_(1),
        lambda: weight.flatten().reshape(2, -1).zero_(),
        lambda: weight.__setitem__((0, 0), 1),
        lambda: torch.neg(exact.float(), out=weight),
        lambda: setattr(weight, "data", exact),
        lambda: nn.init.normal_(weight),
    ):
        with mode(), pytest.raises(RuntimeError, match="cannot be changed"):
            write()
    assert torch.equal(weight.dequantize(), exact.float())


def test_as_a_parameter_it_survives_what_modules_go_through(unexpanded):
    layer, x, file = nn.Linear(256, 96), torch.randn(3, 256), io.BytesIO()
    layer.weight = nn.Parameter(pair(ordered=True)[0], requires_grad=False)
    expected = layer(x)
    torch.save(layer, file)
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    unpickled.load_state_dict(layer.state_dict())
    for twin in (unpickled, copy.deepcopy(layer), layer.share_memory()):
        assert isinstance(twin.weight, nn.Parameter)
        assert not twin.weight.requires_grad
        assert torch.equal(twin(x), expected)
    assert layer.bfloat16().weight.dtype is layer(x.bfloat16()).dtype is torch.bfloat16


@pytest.mark.parametrize(
    "ask", [lambda w: w.requires_grad_(), lambda w: setattr(w, "requires_grad", True)]
)
def test_a_parameter_that_is_to_be_trained_becomes_float(ask):
    layer, (weight, exact) = nn.Linear(256, 96), pair(ordered=True)
    layer.weight = held = nn.Parameter(weight)
    assert not held.requires_grad
    with pytest.warns(UserWarning, match="becomes float"):
        ask(held)
    layer(torch.ones(256)).sum().backward()
    assert type(held) is nn.Parameter
    assert torch.equal(held, exact.float())
    assert torch.equal(held.grad, torch.ones(96, 256))


def test_an_expert_of_a_stack_is_a_view(unexpanded):
    stack, exact = random_weight("Q8_0", 3, 8, 64, activation_dtype=torch.int16)
    apart = QuantizedWeight("Q8_0", stack.codes0.unbind(), activation_dtype=torch.int16)
    x = torch.randn(2, 64)
    for weight in (stack, apart):
        assert worst_error(x @ weight[2].T, x.double() @ exact[2].T) < BOUND


def test_bad_arguments_are_named():
    codes, _ = random_stored("Q8_0", 4, 32)
    for arguments, options, message in (
        (("Q9", codes), {}, "format is 'Q9'"),
        (("Q8_0", codes[:, :33]), {}, "codes"),
        (("Q8_0", codes, torch.ones(4)), {}, "holds its own scales"),
        (("Q8_0", codes), {"row_order": torch.zeros(4).long()}, "row_order must hold"),
        (("Q8_0", codes), {"activation_dtype": torch.float16}, "activation_dtype"),
    ):
        with pytest.raises(ValueError, match=message):
            QuantizedWeight(*arguments, **options)
