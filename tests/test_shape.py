"""Every way in ends in the same few `@njit(parallel=True, fastmath=True)` functions."""

import sys

import numba
import numpy as np
import pytest
import torch
from numba import prange

from numbakern import Int8Linear
from numbakern.codegen import threaded
from numbakern.decoder.blocks import mixture
from numbakern.delta import loops as delta
from numbakern.moe import backward_loops, fused_experts
from numbakern.moe import loops as moe
from numbakern.optim import FusedAdagrad, FusedAdam, FusedLion
from numbakern.optim import loops as optim
from numbakern.quantized import loops as quantized
from synthetic.weights import random_weight
from tests.support import parameter, random_layer, run_python

KERNELS = [
    kernel
    for module in (optim, moe, backward_loops, quantized, delta)
    for kernel in vars(module).values()
    if numba.extending.is_jitted(kernel)
]


def kernels_called_by(function):
    function()  # which compiles
    seen = []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
    try:
        function()
    finally:
        sys.setprofile(None)
    return [kernel for code in seen for kernel in KERNELS if code is kernel.__code__]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_each_has_the_decorator_and_loops_of_its_own(kernel):
    assert kernel.targetoptions["parallel"] is kernel.targetoptions["fastmath"] is True
    assert "prange" in kernel.__code__.co_names


@pytest.mark.parametrize("kind", [FusedAdam, FusedLion])
@pytest.mark.parametrize("tensors", [1, 1000])
def test_a_step_is_one_call(kind, tensors):
    optimizer = kind([parameter(100) for _ in range(tensors)])
    optimizer.step()
    assert kernels_called_by(optimizer.step) == [optim.fused_step]


def test_a_sparse_step():
    table = parameter(9, 4)
    table.grad = table.grad.to_sparse(1)
    called = kernels_called_by(FusedAdagrad([table]).step)
    assert called == [optim.group_lookups, optim.on_rows]


def test_a_layer_is_one_call_and_training_adds_the_router_and_the_backward_pass():
    layer, x = random_layer(), torch.randn(3, 128, requires_grad=True)
    with torch.no_grad():
        assert kernels_called_by(lambda: layer(x)) == [moe.moe_feed_forward]
    called = kernels_called_by(lambda: layer(x).sum().backward())
    assert called[:3] == [moe.route, moe.moe_feed_forward, backward_loops.moe_backward]


def test_other_formats_and_the_decoder_run_the_same_function():
    w1, w2, w3 = (random_weight("Q4_K", 2, 256, 256)[0] for _ in range(3))
    inputs = torch.randn(1, 256), torch.tensor([[1]]), torch.ones(1, 1)
    called = kernels_called_by(lambda: fused_experts(*inputs, w1, w2, w3, None, None, None))
    assert called == [moe.moe_feed_forward] == [mixture.moe_feed_forward]
    assert "moe_feed_forward" in mixture.mixture.__code__.co_names
    linear = Int8Linear.from_float(torch.nn.Linear(256, 8, bias=False))
    assert kernels_called_by(lambda: linear(inputs[0])) == [quantized.linear]


def test_tensors_arrive_as_views_of_their_own_memory(monkeypatch):
    def spy(*arguments):
        seen.extend(arguments)
        return moe.moe_feed_forward(*arguments)

    layer, x, seen = random_layer().requires_grad_(False), torch.randn(3, 128).bfloat16(), []
    monkeypatch.setattr(sys.modules["numbakern.moe.forward"], "moe_feed_forward", spy)
    y = layer(x)
    views, stored = [seen[0], seen[-1], *seen[2][:2]], layer.state_dict()
    tensors = [x, y, stored["cond_ffn.w1"], stored["cond_ffn.scales1"]]
    assert [view.ctypes.data for view in views] == [tensor.data_ptr() for tensor in tensors]
    assert [view.nbytes for view in views] == [tensor.nbytes for tensor in tensors]
    assert views[0].dtype == np.uint16
    x.untyped_storage().resize_(0)  # as FSDP does, and `Tensor.numpy()` would forbid


def test_the_loops_count_no_references():
    """One that did would leak its callers' arrays, and load Numba's runtime in every process."""
    random_layer()(torch.randn(3, 128, requires_grad=True)).sum().backward()
    FusedAdam([parameter(9)], max_grad_norm=1.0).step()
    libraries = [result.library for kernel in KERNELS for result in kernel.overloads.values()]
    assert len(libraries) >= 5
    assert not any("@NRT_" in str(library._get_module_for_linking()) for library in libraries)


def test_a_prange_that_numba_overlooks_is_reported(tmp_path, monkeypatch):
    @threaded
    @numba.njit(parallel=True, fastmath=True)
    def fill(values, is_wanted):
        for i in prange(len(values)):
            values[i] = 0
        for i in prange(len(values) if is_wanted else 0):
            values[i] = 1

    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="a prange of fill runs on one thread"):
        fill(np.zeros(3), True)


ALL_KINDS = """
        from numbakern.decoder import Decoder
        from numbakern.optim import FusedAdagrad, FusedAdam
        from tests.decoder.models import random_model
        from tests.support import parameter, random_layer
        torch.manual_seed(0)
        layer, x = random_layer(256, 256), torch.randn(9, 256, requires_grad=True)
        (y := layer(x)).square().sum().backward()
        dense, table = parameter(100_000), parameter(9000, 4)
        table.grad = table.grad.to_sparse(1)
        FusedAdam([dense], max_grad_norm=1.0).step()
        FusedAdagrad([table]).step()
        logits = Decoder(random_model())(torch.tensor([[1, 2, 3]]))
        results = [t.detach().numpy().tobytes() for t in (y, x.grad, dense, table, logits)]
        print(hashlib.sha256(b"".join(results)).hexdigest())
        print(numba.np.ufunc.parallel._is_initialized)
"""


@pytest.mark.slow
def test_without_numbas_hook_the_loops_give_the_same_bits_on_its_own_threads():
    start = """
        import hashlib, numba, torch
        from numba.core import typed_passes
        kept = typed_passes.NativeParforLowering
        if {has_moved}:
            del typed_passes.NativeParforLowering
        import numbakern
        typed_passes.NativeParforLowering = kept
    """
    usual, fallback = (
        run_python(start.format(has_moved=has_moved) + ALL_KINDS).split()
        for has_moved in (False, True)
    )
    assert usual == [fallback[0], "False"]
    assert fallback[1] == "True"
