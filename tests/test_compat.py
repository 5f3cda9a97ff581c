"""The private names in the `_compat` modules are where we expect, and do what we expect."""

import ctypes
import re

import pytest
import torch
from torch.autograd import forward_ad

from numbakern import Int8Linear
from numbakern.codegen._compat import facts, lowering
from numbakern.optim import _compat as optim
from numbakern.quantized import _compat as quantized
from numbakern.runtime import _compat as runtime
from numbakern.runtime import operators
from tests.support import ROOT, run_python


def test_private_names_of_other_libraries_stay_in_those_files():
    private = re.compile(r"\b(torch|numba|numpy|np|nn|forward_ad)(\.\w+)*\.(_[a-zA-Z]|core\b)")
    files = [
        f for f in (ROOT / "numbakern").rglob("*.py") if "_compat" not in (f.stem, f.parent.name)
    ]
    files = [f for f in files if "speedtest" not in f.parts]  # which calls torch's own peers
    assert [f.name for f in files if private.search(f.read_text())] == []


def test_numbas_library_still_calls_the_passes_that_we_leave_out():
    (base,) = type(lowering.new_library("probe")).__bases__
    assert all(hasattr(base, name) for name in ("_optimize_functions", "_optimize_final_module"))
    assert "ASIMDDP" in facts.numpy_cpu_features()


def test_a_tensors_layout_is_found():
    tensor, layout = torch.ones(1), runtime.TENSOR_LAYOUT
    assert ctypes.c_uint64.from_address(id(tensor) + layout.handle_at).value == tensor._cdata
    assert ctypes.c_uint64.from_address(tensor._cdata + layout.keys_at).value == layout.keys


def test_watchers_are_told_from_none():
    x, module = torch.ones(1), torch.nn.ReLU()
    assert not (runtime.needs_dispatcher(x) or runtime.is_hooked(module))
    assert runtime.needs_dispatcher(torch._efficientzerotensor(1))
    for watcher in (
        torch.profiler.profile(),
        torch.device("cpu"),
        torch._subclasses.FakeTensorMode(),
    ):
        with watcher:
            assert runtime.needs_dispatcher(x)
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        with getattr(module, f"register_{kind}_hook")(print):
            assert runtime.is_hooked(module)
    assert forward_ad._current_level == -1


def test_without_those_names_layers_take_the_slow_path():
    code = """
        import torch
        lost = [(torch._C, "_dispatch_tls_local_include_set"), (torch._C, "_dispatch_keys")]
        kept = [getattr(*place) for place in lost]
        for place in lost:
            delattr(*place)
        import numbakern
        for place, value in zip(lost, kept):
            setattr(*place, value)  # torch itself needs them
        layer = numbakern.Int8Linear(2, 1)
        layer.codes += 3
        with torch.profiler.profile() as profile:
            y = layer(torch.ones(2))
        print(y.item(), "numbakern::quantized_linear" in [e.name for e in profile.events()])
    """
    assert run_python(code) == "6.0 True\n"


def test_without_forward_modes_level_a_tangent_is_still_refused(monkeypatch):
    layer = Int8Linear.from_float(torch.nn.Linear(2, 2))
    stand_in = type("Moved", (), {"unpack_dual": staticmethod(forward_ad.unpack_dual)})
    monkeypatch.setattr(runtime, "forward_ad", stand_in)
    assert not operators.is_watched(torch.ones(2))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_the_optimizers_names():
    optimizer = torch.optim.Adam([torch.ones(1)], fused=True)
    assert optim.outside_the_compiler is torch._disable_dynamo
    assert getattr(optimizer, optim.HANDLES_SCALER)
    assert optim.step_without_hooks(torch.optim.Adam) is not torch.optim.Adam.step
    assert optim.is_zero_tensor(torch._efficientzerotensor(1))
    assert not optim.is_schedulers_wrapper(optimizer.step)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loss, seen = 2 * (param := torch.ones((), requires_grad=True)), []
    assert optim.is_schedulers_wrapper(optimizer.step)
    assert optim.version(torch.ones(1).neg_()) == 1

    @param.register_hook
    def look(_):
        seen.append(optim.backward_number() >= 0)
        optim.after_backward(seen.append)

    loss.backward()
    assert seen == [True, True]


def test_the_arguments_that_an_operator_writes():
    a, b = torch.ones(2, 1)
    assert [id(t) for t in quantized.written_by(torch.ops.aten.add_.Tensor, (a, b), {})] == [id(a)]
    assert [id(t) for t in quantized.written_by(torch.ops.aten.neg.out, (a,), {"out": b})] == [
        id(b)
    ]
