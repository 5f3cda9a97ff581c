import mmap
import tracemalloc

import pytest
import torch

from numbakern.moe import fused_experts, reference
from numbakern.runtime import scratch
from tests.support import random_experts, worst_error


@pytest.fixture
def arguments():
    tensors = random_experts(4, 48, 40)._asdict()
    routes = {"expert_indices": torch.randint(4, (5, 2)), "expert_weights": torch.rand(5, 2)}
    return {"x": torch.randn(5, 40), **routes, **tensors}


def test_halves_of_one_tensor_are_read_in_place(arguments):
    expected = fused_experts(**arguments)
    for first, second in (("w1", "w3"), ("scales1", "scales3")):
        arguments[first], arguments[second] = torch.cat(
            [arguments[first], arguments[second]], 1
        ).chunk(2, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = fused_experts(**arguments)
    assert torch.equal(result, expected)
    assert max(event.cpu_memory_usage for event in profile.events()) < arguments["w1"].numel()


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("offset", [1, 8, 24])
def test_codes_in_a_read_only_map_at_any_offset(arguments, tmp_path, offset):
    expected, codes = fused_experts(**arguments), arguments["w2"]
    (tmp_path / "codes").write_bytes(bytes(offset) + codes.numpy().tobytes())
    with open(tmp_path / "codes", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    arguments["w2"] = torch.frombuffer(mapped, dtype=torch.int8, offset=offset).view(codes.shape)
    assert torch.equal(fused_experts(**arguments), expected)


@pytest.mark.parametrize("name", ["x", "expert_indices", "expert_weights"])
def test_inputs_in_any_layout(arguments, name):
    expected, value = fused_experts(**arguments), arguments[name]
    for view in (value.T.contiguous().T, torch.stack([value] * 3, 1)[:, -1], (-value)._neg_view()):
        assert torch.equal(fused_experts(**arguments | {name: view}), expected)


def test_a_remembered_call_notices_every_change(arguments):
    expected = fused_experts(**arguments)
    arguments["w1"].share_memory_()
    assert torch.equal(fused_experts(**arguments), expected)
    arguments["scales2"].mul_(2)
    assert torch.equal(fused_experts(**arguments), 2 * expected)
    with pytest.raises(ValueError, match="w2 has shape"):
        fused_experts(**arguments | {"w2": arguments["w2"].view(4, 48, 40)})
    for name in ("x", "expert_indices", "w3", "scales1"):
        tensor = arguments[name].clone()
        fused_experts(**arguments | {name: tensor})
        for size in (8, 0):
            tensor.untyped_storage().resize_(size)
            with pytest.raises(RuntimeError, match=f"{name} needs"):
                fused_experts(**arguments | {name: tensor})


@pytest.mark.parametrize("index", [4, -5, 10**6])
def test_an_expert_that_does_not_exist_is_named(arguments, index):
    arguments["expert_indices"][3, 1] = index
    with pytest.raises(
        IndexError, match=rf"expert_indices\[3, 1\] is {index}, but the layer has 4"
    ):
        fused_experts(**arguments)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda t: t[:, 1:], ValueError, "x has shape"),
        ("x", lambda t: t.int(), TypeError, "x has dtype"),
        ("x", lambda t: t.to_sparse(), TypeError, "ordinary dense"),
        ("x", lambda t: t.to("meta"), ValueError, "CPU"),
        ("scales1", lambda t: torch._efficientzerotensor(t.shape), RuntimeError, "scales1 needs"),
        ("expert_indices", lambda t: t[1:], ValueError, "expert_indices has shape"),
        ("expert_indices", lambda t: t.float(), TypeError, "expert_indices has dtype"),
        ("expert_indices", lambda t: t.tolist(), TypeError, "must be a tensor"),
        ("expert_weights", lambda t: t[:, :1], ValueError, "expert_weights has shape"),
        ("w1", lambda t: t.float(), TypeError, "w1 has dtype"),
        ("w1", lambda t: t[:1].expand(5000, -1, -1), ValueError, "past the limits"),
        ("w1", lambda t: t.as_subclass(Subclass), TypeError, "w1 is a Subclass"),
        ("w2", lambda t: t.mT.contiguous().mT, ValueError, "contiguous"),
        ("w3", lambda t: t._neg_view(), ValueError, "resolve_neg"),
        ("w3", lambda t: None, ValueError, "both w3 and scales3"),
        ("scales2", lambda t: t[:3], ValueError, "scales2 has shape"),
        ("scales2", lambda t: t.requires_grad_(), RuntimeError, "scales2 is frozen"),
        ("bias1", lambda t: torch.ones(4, 47), ValueError, "bias1 has shape"),
    ],
)
def test_bad_tensors_are_refused(arguments, name, change, error, message):
    with pytest.raises(error, match=message):
        fused_experts(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    "option",
    [
        {"activation": "swish"},
        {"limit": 0},
        {"limit": torch.tensor(7.0)},
        {"activation_dtype": torch.half},
    ],
)
def test_bad_options_are_refused(arguments, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fused_experts(**arguments, **option)


def test_chunks_give_the_same_result_and_gradients(monkeypatch):
    experts, x = random_experts(4, 48, 40), torch.randn(1, 50, 40, requires_grad=True)
    indices, weights = torch.randint(4, (1, 50, 2)), torch.rand(1, 50, 2, requires_grad=True)
    results = []
    for inputs in ((x, indices, weights), (x[0], indices[0], weights[0])):
        y = fused_experts(*inputs, *experts[:6])
        results.append((y.flatten(), *torch.autograd.grad(y.square().sum(), (x, weights))))
        monkeypatch.setattr(scratch, "MAX_CHUNK_TOKENS", 7)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_scratch_does_not_grow_with_experts_times_tokens():
    peaks, x = [], torch.randn(4096, 128)
    for count in (2, 256):
        experts = random_experts(count, 128, 128)
        routes = (torch.randint(count, (4096, 2)), torch.rand(4096, 2))
        fused_experts(x[:1], routes[0][:1], routes[1][:1], *experts[:6])  # compiles
        scratch._kept.clear()
        tracemalloc.start()
        y = fused_experts(x, *routes, *experts[:6])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert worst_error(y, reference.experts(x, *routes, experts)) < 1e-5
    assert peaks[1] < 1.05 * peaks[0]
