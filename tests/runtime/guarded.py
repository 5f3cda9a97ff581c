"""Every kernel, with every buffer against an unreadable page. A stray access kills the process,
so test_safety.py runs this file in one of its own.
"""

import ctypes
import mmap
from itertools import product

import pytest
import torch

from numbakern import Int8Linear, QuantizedWeight
from numbakern.decoder import Decoder
from numbakern.decoder.states import keys
from numbakern.delta import gated_delta_rule
from numbakern.moe import fused_experts
from numbakern.moe.adapters import Adapters
from numbakern.moe.layer import Int8Experts
from numbakern.optim import FusedAdagrad, FusedAdam, FusedRowwiseAdagrad, FusedSGD, FusedSparseAdam
from numbakern.optim.sparse import tables
from numbakern.quantized.formats import WEIGHT_FORMATS
from numbakern.runtime import scratch
from synthetic.weights import random_stored
from tests.decoder.models import inputs, random_model
from tests.delta.test_rule import operands
from tests.moe.test_adapters import random_adapters
from tests.quantized.test_formats import NAMES
from tests.support import random_codes, random_experts, random_layer

PAGE = mmap.PAGESIZE
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded_bytes(size, at_end):
    inner = -(-size // PAGE) * PAGE
    memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), dtype=torch.uint8).fill_(0xFF)  # NaN
    for offset in (0, PAGE + inner):
        assert _mprotect(memory.data_ptr() + offset, PAGE, 0) == 0
    return memory[PAGE + (inner - size) * at_end :][:size]


@pytest.fixture(params=["start", "end"])
def guard(request, monkeypatch):
    """A function that moves a tensor against the page. Outputs and scratch go there too."""
    at_end = request.param == "end"

    def empty(shape, dtype):
        return (
            guarded_bytes(torch.Size(shape).numel() * dtype.itemsize, at_end)
            .view(dtype)
            .view(shape)
        )

    def new_empty(self, *shape, dtype=None):
        return empty(shape[0] if isinstance(shape[0], tuple) else shape, dtype or self.dtype)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(keys, "zeros", empty)
    monkeypatch.setattr(scratch, "aligned_bytes", lambda size: empty([size], torch.int8).numpy())
    monkeypatch.setattr(scratch, "KEPT_BYTES", -1)
    return lambda tensor: (
        None if tensor is None else empty(tensor.shape, tensor.dtype).copy_(tensor.detach())
    )


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (FusedAdam, torch.float32, {"amsgrad": True}),
        (FusedAdam, torch.float32, {"state_dtype": torch.bfloat16}),
        (FusedAdam, torch.float16, {"master_weights": True}),
        (FusedAdam, torch.bfloat16, {"stochastic_rounding": True}),
        (FusedSGD, torch.bfloat16, {"master_weights": True, "momentum": 0.9}),
        (FusedSGD, torch.float64, {}),
        (FusedAdagrad, torch.bfloat16, {}),
        (FusedAdam, torch.float32, {"state_dtype": torch.int8, "ema_decay": 0.9}),
    ],
)
def test_optimizers(guard, kind, dtype, options):
    params = [guard(torch.randn(size).to(dtype)) for size in (1, 7, 33, 63, 4097, 70_001)]
    optimizer = kind(params, max_grad_norm=1.0, **options)
    for _ in range(2):
        for param in params:
            param.grad = guard(torch.randn_like(param))
        optimizer.step()
        for state in optimizer.state.values():
            state.update({key: guard(value) for key, value in state.items()})
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize(
    ("kind", "options"), [(FusedSparseAdam, {"state_dtype": torch.int8}), (FusedRowwiseAdagrad, {})]
)
def test_sparse_rows(guard, monkeypatch, kind, options):
    def room(size):
        return guard(torch.empty(size, dtype=torch.uint8)).numpy() if size else b""

    monkeypatch.setattr(tables, "aligned_bytes", room)
    monkeypatch.setattr(tables, "SPARE_ROOM", 1)
    params = [guard(torch.randn(shape)) for shape in ((3, 1), (300, 17), (20, 257))]
    optimizer = kind(params, max_grad_norm=1.0, **options)
    for count in (1, 70, 4099):
        for param in params:
            indices = torch.randint(len(param), (1, count))
            parts = guard(indices), guard(torch.randn(count, param.shape[1]))
            param.grad = torch.sparse_coo_tensor(*parts, param.shape, check_invariants=True)
        optimizer.step()
        for state in optimizer.state.values():
            state.update({key: guard(value) for key, value in state.items()})
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize(("dtype", "activation_dtype"), list(product(FLOATS, [None, torch.int8])))
def test_linear_and_experts(guard, dtype, activation_dtype):
    for tokens, inner, dim in ((1, 1, 1), (2, 3, 33), (5, 130, 65), (7, 17, 2051), (140, 67, 31)):
        x, grad = (guard(torch.randn(tokens, dim).to(dtype)) for _ in range(2))
        codes, scales = random_codes(inner, dim)
        weights = map(guard, (codes, scales.to(dtype), torch.randn(inner).to(dtype)))
        y = Int8Linear._sharing(*weights, activation_dtype)(x.requires_grad_())
        results = [y, *torch.autograd.grad(y, x, guard(y))]

        experts = {
            k: guard(v) for k, v in random_experts(2, inner, dim, biased=True)._asdict().items()
        }
        routes = guard(torch.tensor([[0, 1, 1]] * tokens)), guard(torch.rand(tokens, 3).to(dtype))
        y = fused_experts(x, *routes, **experts, activation_dtype=activation_dtype)
        assert all(t.isfinite().all() for t in (*results, y, *torch.autograd.grad(y, x, grad)))


@pytest.mark.parametrize(
    ("dtype", "gate_dtype"), list(zip(FLOATS, [torch.int8, *FLOATS[1:]], strict=True))
)
def test_router(guard, dtype, gate_dtype):
    for tokens, count, dim in ((1, 1, 1), (3, 5, 33), (9, 67, 130)):
        layer = random_layer(dim, 1, count, min(count, 3))
        if gate_dtype is torch.int8:
            layer.gate = Int8Linear._sharing(*map(guard, random_codes(count, dim)), None, None)
        else:
            layer.gate.weight.data = guard(layer.gate.weight.to(gate_dtype))
        x = guard(torch.randn(tokens, dim).to(dtype)).requires_grad_()
        weights = layer.route(x)[1]
        assert torch.autograd.grad(weights.square().sum(), x)[0].isfinite().all()
        with torch.no_grad():
            assert layer(x).isfinite().all()


@pytest.mark.parametrize("name", NAMES)
def test_weight_formats(guard, name):
    block = WEIGHT_FORMATS[name].block
    for tokens, rows, channels in (
        (1, 1, block),
        (2, 3, 256),
        (5, 37, 512 + block),
        (13, 130, 256),
    ):
        weight = QuantizedWeight(name, *map(guard, random_stored(name, rows, channels)))
        x = guard(torch.randn(tokens, channels)).requires_grad_()
        y = torch.nn.functional.linear(x, weight, guard(torch.randn(rows)))
        results = y, *torch.autograd.grad(y, x, guard(y)), weight.dequantize()
        assert all(result.isfinite().all() for result in results)


def test_adapters(guard, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_zeros", lambda self, shape: guard(torch.zeros(shape)))
    for tokens, inner, dim, rank in ((1, 1, 1, 1), (3, 33, 65, 5), (140, 67, 261, 9)):
        w = random_experts(2, inner, dim)
        factors = [guard(t).requires_grad_() for t in random_adapters(w, rank, rank).factors()]
        x, indices = guard(torch.randn(tokens, dim).bfloat16()), torch.tensor([[0, 1, 1]] * tokens)
        y = Int8Experts(w).weighted_sum(x, indices, torch.rand(tokens, 3), Adapters.of(factors))
        assert all(t.isfinite().all() for t in (y, *torch.autograd.grad(y, factors, guard(y))))


def test_decoder(guard, monkeypatch):
    def moved(part):
        if isinstance(part, QuantizedWeight):
            return QuantizedWeight("int8", guard(part.codes0), guard(part.scales0))
        if isinstance(part, tuple):
            return getattr(part, "_make", tuple)(map(moved, part))
        return guard(part) if isinstance(part, torch.Tensor) else part

    monkeypatch.setattr(keys, "SPARE_TOKENS", 0)
    options = {"window": 3, "sinks": True, "normed": "each", "biased": True, "shared": "gated"}
    decoder = Decoder(moved(random_model(dim=33, width=6, heads=(3, 1), **options)))
    (ids, _, mask), past = inputs([1, 0], 44), decoder.new_cache(2)
    for part in ids.split([1, 1, 1, 37, 3, 1], 1):
        seen = guard(mask[:, : past.length + part.shape[1]])
        assert decoder(guard(part), past, mask=seen, keep=None).isfinite().all()


@pytest.mark.parametrize(("tokens", "key_width", "value_width"), [(1, 16, 4), (11, 12, 70)])
def test_the_delta_rule(guard, tokens, key_width, value_width):
    given = [guard(t).requires_grad_() for t in operands(tokens, key_width, value_width)]
    results = gated_delta_rule(*given)
    gradients = torch.autograd.grad(results, given, [*map(guard, results)])
    assert all(result.isfinite().all() for result in (*results, *gradients))
