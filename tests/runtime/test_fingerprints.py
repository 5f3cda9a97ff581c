import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numbakern import Int8Linear
from numbakern.optim import FusedSGD
from numbakern.runtime import _compat
from numbakern.runtime.fingerprints import fingerprinter, python_fingerprint
from tests.support import parameter

MEMORY = torch.zeros(1 << 12)
VIEWS = st.builds(
    lambda dtype, offset, dims: MEMORY.view(dtype).as_strided(
        [size for size, _ in dims], [stride for _, stride in dims], offset
    ),
    st.sampled_from([torch.float32, torch.int32, torch.bfloat16]),
    st.integers(0, 1),
    st.lists(st.tuples(st.integers(1, 2), st.integers(1, 2)), max_size=2) | st.just([(2, 1)] * 9),
)


def facts(tensor, is_pinned):
    if tensor is None:
        return None
    return tensor.dtype, tensor.shape, tensor.stride(), is_pinned and tensor.data_ptr()


@given(st.lists(st.none() | VIEWS, min_size=4, max_size=12))
def test_fingerprints_are_equal_just_when_the_facts_are(tensors):
    calls = [(t[:cut], t[cut:]) for t in itertools.pairwise(tensors) for cut in range(3)]
    calls += [call for t in tensors for call in (((t,), ()), ((), (t,)))]
    prints = [fingerprinter()(*call) for call in calls]
    truths = [tuple(tuple(facts(t, n == 1) for t in call[n]) for n in (0, 1)) for call in calls]
    assert all(prints)
    assert len(set(prints)) == len(set(truths)) == len(set(zip(prints, truths, strict=True)))


class Subclass(torch.Tensor):
    pass


def with_storage(size):
    tensor = torch.ones(9)[1:]
    tensor.untyped_storage().resize_(size)
    return tensor


ODD = {
    "freed": lambda: with_storage(0),
    "one byte short": lambda: with_storage(35),
    "negated": lambda: torch.ones(4)._neg_view(),
    "subclass": lambda: torch.ones(4).as_subclass(Subclass),
    "meta": lambda: torch.ones(4, device="meta"),
    "sparse": lambda: torch.ones(4).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "zero": lambda: torch._efficientzerotensor(4),
    "functional": lambda: torch._to_functional_tensor(torch.ones(4)),
    "no tensor": lambda: 1.0,
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", ODD)
def test_anything_unusual_has_no_fingerprint(kind, capfd):
    odd, usual = ODD[kind](), (torch.ones(4), with_storage(36), torch.ones(0), parameter(3))
    assert fingerprinter()(usual, usual)
    assert fingerprinter()((*usual, odd), ()) == fingerprinter()(usual, (odd,)) == b""
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", ODD)
def test_the_python_fingerprint_is_steady_and_tells_anything_unusual(kind):
    odd, usual = (
        ODD[kind](),
        with_storage(36) if kind in ("freed", "one byte short") else torch.ones(4),
    )
    assert (
        python_fingerprint((usual.clone(),), (usual,))
        == python_fingerprint((usual.clone(),), (usual,))
        != ()
    )
    assert python_fingerprint((odd,), ()) != python_fingerprint((usual,), ())


def test_both_jobs_work_on_a_torch_that_cannot_be_read(monkeypatch):
    monkeypatch.setattr(_compat, "TENSOR_LAYOUT", None)
    fingerprinter.cache_clear()
    try:
        layer, param = Int8Linear(2, 1), parameter(3, value=1.0, grad=1.0)
        optimizer = FusedSGD([param], lr=0.25)
        for number in (1, 2):
            layer.weight = torch.full((1, 2), number, dtype=torch.int8)
            assert layer(torch.ones(number, 2)).tolist() == [[2.0 * number]] * number
            param.data = param.data.clone()
            optimizer.step()
        assert param.tolist() == [0.5] * 3
        param.grad.untyped_storage().resize_(4)
        with pytest.raises(RuntimeError, match="needs 12 bytes"):
            optimizer.step()
    finally:
        fingerprinter.cache_clear()
