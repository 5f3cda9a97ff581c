"""What each release stored opens, and continues as it would have there. `write.py` made it."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import numbakern.integrations.transformers
from numbakern import Int8Linear
from numbakern.moe import MoEFeedForward
from tests.released.write import OPTIMIZERS

pytestmark = pytest.mark.parametrize(
    "folder", [Path(__file__).with_name("2a56b0e")], ids=["2a56b0e"]
)


@pytest.mark.parametrize("is_pickle", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_continues(folder, name, is_pickle):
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
    # The 16-bit values are compared exactly, so the rounding noise must be the same too.
    for result, expected in [(param, stored["next_param"])] + [
        (optimizer.state[param][key], value) for key, value in stored["next_state"].items()
    ]:
        assert_close(result, expected, **({"rtol": 0, "atol": 0} if result.itemsize == 2 else {}))


def test_layers_open_as_a_state_dict_and_as_a_pickle(folder):
    stored = torch.load(folder / "layers.pt")
    loaded = torch.nn.Sequential(Int8Linear(16, 16, bias=True), MoEFeedForward(16, 8, 4, 2))
    loaded.load_state_dict(stored["state_dict"])
    for model in (loaded, torch.load(folder / "layer-pickles.pt", weights_only=False)):
        assert_close(model(stored["x"]), stored["y"])
        assert_close(model.state_dict(), stored["state_dict"], rtol=0, atol=0)


def test_a_transformers_checkpoint_opens(folder):
    stored = torch.load(folder / "checkpoint-logits.pt")
    model, report = AutoModelForCausalLM.from_pretrained(
        folder / "checkpoint", output_loading_info=True
    )
    assert not any(report.values())
    assert_close(model(stored["ids"]).logits, stored["logits"])
