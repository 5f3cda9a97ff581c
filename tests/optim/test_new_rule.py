"""The optimizer that docs/architecture.md builds gets every option without writing any."""

import re

import pytest
import torch
from torch.testing import assert_close

from tests.support import ROOT, parameter, train, twins


@pytest.fixture(scope="module")
def rmsprop():
    section = (ROOT / "docs/architecture.md").read_text().split("## Adding an optimizer")[1]
    names = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names["FusedRMSprop"]


def test_it_clips(rmsprop):
    params = [parameter(70), parameter(3, dtype=torch.complex64)]
    copies = twins(params)
    ours = rmsprop(params, 0.1, eps=0.1, max_grad_norm=1.0)
    ours.step()
    norm = torch.nn.utils.clip_grad_norm_(copies, 1.0)
    torch.optim.RMSprop(copies, 0.1, eps=0.1).step()
    assert_close((params, ours.grad_norm), (copies, norm))


def test_it_keeps_master_weights(rmsprop):
    narrow = parameter(70, dtype=torch.bfloat16)
    wide = narrow.detach().float()
    train(rmsprop([narrow], lr=1e-3, master_weights=True), 20)
    train(rmsprop([wide], lr=1e-3), 20)
    assert torch.equal(narrow, wide.bfloat16())


@pytest.mark.parametrize("bad", [{"max_grad_norm": -1}, {"master_weight": 1}, {"momentum": 0.9}])
def test_it_names_what_it_cannot_take(rmsprop, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        rmsprop([parameter(3)], **bad).step()
