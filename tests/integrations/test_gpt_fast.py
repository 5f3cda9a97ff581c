import pytest
import torch
from torch import nn
from torch.nn.functional import linear, silu

from numbakern import Int8Linear
from numbakern.integrations.gpt_fast import convert
from numbakern.moe import MoEFeedForward
from tests.support import random_codes, worst_error

DIM, INNER, EXPERTS = 128, 160, 4


class Holder(nn.Module):
    """Codes and scales under gpt-fast's names."""

    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            codes, scales = random_codes(*shape)
            self.register_buffer(name, codes)
            self.register_buffer(
                "scales" + name.removeprefix("weight").removeprefix("w"), scales.bfloat16()
            )

    def forward(self, x):
        return linear(x, self.weight.to(x.dtype)) * self.scales


class TheirMoE(nn.Module):
    def __init__(self, int8_gate):
        super().__init__()
        self.dim, self.num_activated_experts = DIM, 2
        self.gate = (
            Holder(weight=(EXPERTS, DIM)) if int8_gate else nn.Linear(DIM, EXPERTS, bias=False)
        )
        up = (EXPERTS, INNER, DIM)
        self.cond_ffn = Holder(w1=up, w2=(EXPERTS, DIM, INNER), w3=up)

    def forward(self, x):
        weights, indices = self.gate(x).softmax(-1).topk(2)
        c = self.cond_ffn
        w1, w2, w3 = (
            (getattr(c, f"w{n}").to(x.dtype) * getattr(c, f"scales{n}")[..., None])[indices]
            for n in "123"
        )
        hidden = silu(w1 @ x[:, None, :, None]) * (w3 @ x[:, None, :, None])
        return ((w2 @ hidden)[..., 0] * (weights / weights.sum(-1, keepdim=True))[..., None]).sum(1)


def their_model(moe=TheirMoE):
    blocks = [
        nn.Sequential(Holder(weight=(DIM, DIM)), moe(int8), nn.RMSNorm(DIM))
        for int8 in (True, False)
    ]
    return nn.Sequential(nn.Embedding(50, DIM), *blocks, Holder(weight=(50, DIM)))


def loaded_as_their_scripts_do(path, moe=TheirMoE):
    with torch.device("meta"):
        model = their_model(moe)
    model.load_state_dict(torch.load(path, mmap=True, weights_only=True), assign=True)
    return model.to(device="cpu", dtype=torch.bfloat16).eval()


def test_convert_shares_storage_and_keeps_the_result(tmp_path):
    torch.save(their_model().state_dict(), path := tmp_path / "model_int8.pth")
    model, tokens = loaded_as_their_scripts_do(path), torch.arange(20)
    expected = loaded_as_their_scripts_do(path).double()(tokens)
    addresses = {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
    assert convert(model) is model
    assert {key: tensor.data_ptr() for key, tensor in model.state_dict().items()} == addresses
    assert [type(m) for m in (*model[1][:2], model[3])] == [Int8Linear, MoEFeedForward, Int8Linear]
    direct = loaded_as_their_scripts_do(path, lambda _: MoEFeedForward(DIM, INNER, EXPERTS, 2))
    assert torch.equal(convert(direct)(tokens), model(tokens))
    assert worst_error(model.float()(tokens), expected) < 1e-5


def test_from_module_quantises_float_experts():
    theirs, x = TheirMoE(False), torch.randn(6, DIM)
    expected = theirs(x)
    for n in "123":
        experts = theirs.cond_ffn
        setattr(
            experts,
            f"w{n}",
            getattr(experts, f"w{n}") * getattr(experts, f"scales{n}").float()[..., None],
        )
        delattr(experts, f"scales{n}")
    assert worst_error(MoEFeedForward.from_module(theirs)(x), expected.double()) < 0.02


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="holds no MoE"):
        convert(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(TypeError, match="not built like gpt-fast's"):
        MoEFeedForward.from_module(nn.Linear(2, 2))


HOOKS = ["forward_pre", "forward", "full_backward_pre", "full_backward"]
HOOKS += ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"]


@pytest.mark.parametrize("name", ["0", "1", "1.gate", "1.cond_ffn"])
@pytest.mark.parametrize("int8_gate", [False, True])
def test_hooks_move_to_the_new_modules_and_old_handles_remove_them(name, int8_gate):
    model, calls = nn.Sequential(Holder(weight=(DIM, DIM)), TheirMoE(int8_gate)), []
    handles = [
        getattr(model.get_submodule(name), f"register_{kind}_hook")(
            lambda module, *_, kind=kind: calls.append((kind, module))
        )
        for kind in HOOKS
    ]

    def use():
        calls.clear()
        model(torch.randn(3, DIM, requires_grad=True)).sum().backward()
        model.load_state_dict(model.state_dict())
        return calls

    convert(model)
    assert use() == [(kind, model.get_submodule(name)) for kind in HOOKS]
    for handle in handles:
        handle.remove()
    assert use() == []


@pytest.mark.parametrize("name", ["1", "1.cond_ffn"])
@torch.no_grad()
def test_a_hook_that_changes_the_output_still_does(name):
    model, x = nn.Sequential(Holder(weight=(DIM, DIM)), TheirMoE(False)), torch.randn(3, DIM)
    expected = 2 * model(x).double()
    model.get_submodule(name).register_forward_hook(
        lambda module, args, kwargs, output: 2 * output, with_kwargs=True
    )
    assert worst_error(convert(model)(x), expected) < 1e-5
