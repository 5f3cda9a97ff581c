"""gpt-fast's Mixtral on the native decoder, against its own modules."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from numbakern.decoder import Decoder, set_enabled
from numbakern.integrations.gpt_fast import convert, which_path
from synthetic import gpt_fast as tiny
from tests.support import worst_error

ROOM = 24


@pytest.fixture(autouse=True)
def native_calls(monkeypatch):
    """Grows by one for each call that the decoder answers."""
    calls, call = [], Decoder.__call__

    def counted(*args, **kwargs):
        logits = call(*args, **kwargs)
        calls.extend([1] * (logits.shape[-1] == tiny.TINY["vocab_size"]))  # and not on a trial
        return logits

    monkeypatch.setattr(Decoder, "__call__", counted)
    with torch.no_grad():
        yield calls
    set_enabled(True)


def pair(batch=1, dtype=torch.float32, **sizes):
    """A converted model, and the same one as it was."""
    torch.manual_seed(0)
    theirs = tiny.Mixtral(**sizes).to(dtype)
    ours = convert(copy.deepcopy(theirs))
    for model in (ours, theirs):
        model.setup_caches(batch, ROOM)
    return ours, theirs


def compare(ours, theirs, positions, batch=1, tolerance=2e-5):
    positions = torch.tensor(list(positions), dtype=torch.int32)
    ids = torch.randint(50, (batch, len(positions)), dtype=torch.int32)
    logits, expected = ours(ids, input_pos=positions), theirs(ids, positions)
    assert (logits.shape, logits.dtype) == (expected.shape, expected.dtype)
    assert worst_error(logits, expected.double()) < tolerance


@pytest.mark.parametrize("batch", [1, 2])
def test_the_two_paths_share_one_cache_that_is_rewound_and_filled(batch, native_calls):
    ours, theirs = pair(batch)
    steps = [range(9), [9], [10], [11], range(5), [5], range(6, 23), [23]]
    for number, positions in enumerate(steps):
        set_enabled(number not in (2, 5))
        compare(ours, theirs, positions, batch)
    assert len(native_calls) == 6
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)


def test_bfloat16_differs_only_by_rounding(native_calls):
    ours, theirs = pair(dtype=torch.bfloat16, num_experts=2)  # so routing is fixed
    for positions in (range(9), [9]):
        compare(ours, theirs, positions, tolerance=4 * torch.finfo(torch.bfloat16).eps)
    assert len(native_calls) == 2


def _qkv(model):
    return model.layers[1].attention.wqkv


FOLLOWED = {
    "values": lambda m: _qkv(m).scales.mul_(2),
    "data": lambda m: setattr(_qkv(m).scales, "data", 2 * _qkv(m).scales),
    "eps": lambda m: setattr(m.norm, "eps", 0.5),
    "table": lambda m: m.freqs_cis.mul_(0.5),
    "caches": lambda m: m.setup_caches(1, 2 * ROOM),
    "layers": lambda m: m.layers.pop(0),
}
DECLINED = {
    "hook": lambda m: m.layers[1].attention.register_forward_hook(lambda *call: 2 * call[2]),
    "mask": lambda m: m.causal_mask.triu_(-2),
    "member": lambda m: setattr(m.layers[1].attention, "window", 99),
    "setting": lambda m: setattr(m.config, "window", 99),
    "clip": lambda m: setattr(m.layers[0].attention, "clip_qkv", 8.0),
    "norm": lambda m: setattr(m.layers[1], "ffn_norm", nn.LayerNorm(64, bias=False)),
}


@pytest.mark.parametrize("name", FOLLOWED | DECLINED)
def test_a_later_edit_takes_effect(name, native_calls):
    compare(*(models := pair()), range(6))
    for model in models:
        (FOLLOWED | DECLINED)[name](model)
    compare(*models, range(6, 9))
    assert len(native_calls) == 1 + (name in FOLLOWED)


def _swapped(self, places, keys, values):
    self.v_cache[:, :, places], self.k_cache[:, :, places] = keys, values
    return self.v_cache, self.k_cache


def _around(function, change):
    return lambda self, *args: change(function(self, *args))


@pytest.mark.parametrize(
    ("owner", "name", "code", "reason"),
    [
        (tiny, "turned", lambda x, turns: x, "the cache of keys"),
        (tiny.StaticCache, "update", _swapped, "the cache of keys"),
        (tiny.Attention, "forward", _around(tiny.Attention.forward, torch.neg), "otherwise"),
        (tiny.Layer, "forward", _around(tiny.Layer.forward, torch.tanh), "otherwise"),
        (tiny.Mixtral, "forward", _around(tiny.Mixtral.forward, torch.tanh), "the result"),
        (tiny.Norm, "forward", _around(tiny.Norm.forward, lambda x: x.clamp(max=30)), "number 30"),
    ],
)
def test_other_code_is_noticed(owner, name, code, reason, monkeypatch, native_calls):
    (ours, theirs), inputs = pair(), (torch.arange(6)[None], torch.arange(6))
    ours(*inputs)
    monkeypatch.setattr(owner, name, code)
    assert worst_error(ours(*inputs), theirs(*inputs).double()) < 2e-5
    assert len(native_calls) == 1
    assert reason in which_path(ours)


def test_other_calls_go_through_the_modules(native_calls):
    ours, theirs = pair()
    for positions in ([0, 2, 3], [2, 1], [-1]):
        compare(ours, theirs, positions)
    compare(torch.compile(ours, backend="eager", fullgraph=True), theirs, range(3))
    for token, position in ((50, 0), (-1, 0), (1, ROOM)):
        with pytest.raises(IndexError):
            ours(torch.tensor([[token]]), torch.tensor([position]))
    with torch.enable_grad():
        assert ours(torch.tensor([[1]]), torch.tensor([0])).requires_grad
    assert not native_calls


def test_a_copy_has_its_own_cache(native_calls):
    ours, theirs = pair()
    compare(ours, theirs, range(6))
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        compare(other, copy.deepcopy(theirs), range(3, 7))
    compare(ours, theirs, [6])
    assert (len(native_calls), which_path(ours)) == (4, "the native decoder")


def test_transformers_is_not_imported():
    code = "import sys, numbakern.integrations.gpt_fast; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
