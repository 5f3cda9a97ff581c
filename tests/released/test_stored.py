"""What a release stored opens, and continues as it would have there. `write*.py` made it."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import numbakern.integrations.transformers
from numbakern import Int8Linear
from numbakern.moe import MoEFeedForward
from tests.released import write, write_2
from tests.tiny_models import TOKENS, distance

VERSION_1, VERSION_2 = (Path(__file__).with_name(commit) for commit in ("2a56b0e", "ad74eb8"))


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
