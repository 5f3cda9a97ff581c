"""What a release stored opens, and continues as it would have there. `write*.py` made it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import numbakern.integrations.transformers
from numbakern import Int8Linear, QuantizedWeight
from numbakern.moe import MoEFeedForward
from synthetic.models import TOKENS, distance
from tests.released import write, write_2, write_3

VERSION_1, VERSION_2 = (Path(__file__).with_name(commit) for commit in ("2a56b0e", "ad74eb8"))
WITH_BUFFERS = Path(__file__).with_name("8de2c02")


def continued(folder, name, is_pickle):
    """What was stored, and a parameter and its state after the next steps from there."""
    stored = torch.load(folder / "optimizer-states.pt")[name]
    if is_pickle:
        optimizer = torch.load(folder / "optimizer-pickles.pt", weights_only=False)[name]
    else:
        optimizer = getattr(numbakern.optim, stored["class"])([stored["param"]])
        optimizer.load_state_dict(stored["state_dict"])
    assert optimizer.state_dict()["param_groups"] == stored["state_dict"]["param_groups"]
    assert_close(optimizer.state_dict()["state"], stored["state_dict"]["state"], rtol=0, atol=0)
    (param,) = optimizer.param_groups[0]["params"]
    for param.grad in stored["next_grads"]:
        optimizer.step()
    return stored, param, optimizer.state[param]


@pytest.mark.parametrize("is_pickle", [False, True])
@pytest.mark.parametrize("name", write.OPTIMIZERS)
def test_an_optimizer_continues(name, is_pickle):
    stored, param, state = continued(VERSION_1, name, is_pickle)
    # The 16-bit values are compared exactly, so the rounding noise must be the same too.
    for result, expected in [(param, stored["next_param"])] + [
        (state[key], value) for key, value in stored["next_state"].items()
    ]:
        assert_close(result, expected, **({"rtol": 0, "atol": 0} if result.itemsize == 2 else {}))


@pytest.mark.parametrize("is_pickle", [False, True])
@pytest.mark.parametrize("name", write_2.OPTIMIZERS)
def test_an_optimizer_of_version_2_continues(name, is_pickle):
    stored, param, state = continued(VERSION_2, name, is_pickle)
    assert state.keys() == stored["next_state"].keys()
    # Of thousands of weights, another CPU may round one the other way.
    assert (param != stored["next_param"]).sum() <= 4


def test_layers_open_as_a_state_dict_and_as_a_pickle():
    stored = torch.load(VERSION_1 / "layers.pt")
    loaded = torch.nn.Sequential(Int8Linear(16, 16, bias=True), MoEFeedForward(16, 8, 4, 2))
    loaded.load_state_dict(stored["state_dict"])
    for model in (loaded, torch.load(VERSION_1 / "layer-pickles.pt", weights_only=False)):
        assert_close(model(stored["x"]), stored["y"])
        assert_close(model.state_dict(), stored["state_dict"], rtol=0, atol=0)


def test_a_transformers_checkpoint_opens():
    stored = torch.load(VERSION_1 / "checkpoint-logits.pt")
    model, report = AutoModelForCausalLM.from_pretrained(
        VERSION_1 / "checkpoint", output_loading_info=True
    )
    assert not any(report.values())
    assert_close(model(stored["ids"]).logits, stored["logits"])


@pytest.mark.parametrize("name", ["from_gguf", "from_safetensors"])
def test_a_checkpoint_of_version_2_opens(name):
    model, report = AutoModelForCausalLM.from_pretrained(VERSION_2 / name, output_loading_info=True)
    assert not any(report.values())
    # 16-bit activations err by about 2**-15 in each product, and a wrong weight by far more.
    expected = torch.load(VERSION_2 / f"{name}-logits.pt")
    assert distance(model(TOKENS[:1, :4]).logits.detach(), expected) < 5e-4


@pytest.mark.parametrize("name", ["linear", "moe", "head", "conv1d", "experts", "formats"])
def test_a_pickled_layer_that_held_buffers_opens_with_parameters(name):
    layer, state, x, y = torch.load(WITH_BUFFERS / "layer-pickles.pt", weights_only=False)[name]
    assert_close(write_3.run(layer, x), y)
    assert {k: v.tolist() for k, v in layer.state_dict().items()} == {
        k: v.tolist() for k, v in state.items()
    }
    assert not [*layer.buffers()]
    assert all(
        isinstance(p, QuantizedWeight) for n, p in layer.named_parameters() if "bias" not in n
    )
    if name in ("linear", "head", "conv1d"):
        product = x @ (layer.weight if name == "conv1d" else layer.weight.T)
        assert_close(product + (0 if layer.bias is None else layer.bias), y)


@pytest.mark.parametrize("name", ["layers", "frozen embedding", "trained embedding"])
def test_an_optimizer_over_parameters_that_lacked_the_int8_weights_opens(name):
    saved, moments = torch.load(WITH_BUFFERS / "optimizer-states.pt")[name]
    model = write_3.trainable(name)
    optimizer = numbakern.optim.FusedAdam(model.named_parameters())
    optimizer.load_state_dict(saved)
    params = dict(model.named_parameters())
    assert optimizer.param_groups[0]["param_names"] == list(params)
    assert len(params) > len(saved["param_groups"][0]["params"])
    assert len(optimizer.state) == len(moments)
    loaded = {key: optimizer.state[params[key]]["exp_avg"] for key in moments}
    assert_close(loaded, moments, rtol=0, atol=0)


def from_the_state_dict(folder):
    model = write_3.tied("gpt_oss", **write_3.EXPERTS)
    model.load_state_dict(torch.load(WITH_BUFFERS / "tied-logits.pt")["state_dict"])
    return model


@pytest.mark.parametrize(
    "opening",
    [
        AutoModelForCausalLM.from_pretrained,
        lambda f: numbakern.load(f)[0],
        from_the_state_dict,
    ],
)
@pytest.mark.filterwarnings("ignore:a quantised weight")
def test_a_head_that_was_stored_as_a_copy_is_tied_and_loses_no_bit(opening, tmp_path):
    stored, model = torch.load(WITH_BUFFERS / "tied-logits.pt"), opening(WITH_BUFFERS / "tied")
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for mode in (torch.enable_grad, torch.no_grad):  # the modules, and the native decoder
        with mode():
            assert_close(model(stored["ids"]).logits, stored["logits"])
    model.save_pretrained(tmp_path)
    files = (
        load_file(folder / "model.safetensors") for folder in (tmp_path, WITH_BUFFERS / "tied")
    )
    assert_close(*files, rtol=0, atol=0)
    model.get_input_embeddings().requires_grad_()
    assert torch.equal(model.lm_head.weight, stored["state_dict"]["model.embed_tokens.weight"])
