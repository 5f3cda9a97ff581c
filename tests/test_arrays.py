import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numbakern import arrays
from numbakern.moe import MoEFeedForward, reference
from numbakern.optim import FusedAdam
from numbakern.optim.reference import Reference
from tests.support import random_experts, run_python, worst_error


@pytest.mark.parametrize("kernel", [arrays.adam_step, arrays.moe_feed_forward])
def test_they_are_parallel_fastmath_functions(kernel):
    assert numba.extending.is_jitted(kernel)
    assert kernel.targetoptions["parallel"] is kernel.targetoptions["fastmath"] is True


@given(
    shape=st.sampled_from([(0, 3), (1, 1), (7, 9), (3, 11_000)]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    decay=st.sampled_from([0.0, 0.1]),
    decoupled=st.booleans(),
    seed=st.integers(0, 99),
)
def test_adam_matches_torch_in_float64_and_has_fused_adams_bits(
    shape, dtype, decay, decoupled, seed
):
    torch.manual_seed(seed)
    param = torch.randn(shape, dtype=dtype)
    twin, moments = param.clone(), np.zeros((2, *shape), param.numpy().dtype)
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": decay}
    options["decoupled_weight_decay"] = decoupled
    exact, fused = Reference(torch.optim.Adam, [twin], **options), FusedAdam([twin], **options)
    for step in (1, 2, 3):
        twin.grad = torch.randn_like(param)
        twin.grad += twin.grad.sign()
        views = np.from_dlpack(param), np.from_dlpack(twin.grad)
        arrays.adam_step(*views, *moments, step, 0.1, 0.8, 0.9, 1e-3, decay, decoupled)
        exact.step()
        fused.step()
    torch.testing.assert_close(
        param.double(), exact.params[0], rtol=0, atol=20 * torch.finfo(dtype).eps
    )
    assert torch.equal(param, twin)


def test_nan_and_inf_travel_in_spite_of_fastmath():
    param, grad = np.array([1, 1, np.inf, 1] * 9, "f"), np.array([np.nan, np.inf, 0, 1] * 9, "f")
    arrays.adam_step(param, grad, *np.zeros((2, 36), "f"), 1, 0.5)
    np.testing.assert_allclose(param, [np.nan, np.nan, np.inf, 0.5] * 9, rtol=1e-6)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grad": np.ones((4, 6), "f")[:, ::2]}, ValueError, "contiguous"),
        ({"grad": np.ones((3, 4), "f").T}, ValueError, "same order"),
        ({"grad": np.ones((3, 4), "f")}, ValueError, "grad must have the shape"),
        ({"grad": np.ones(12, "f")}, ValueError, "grad has 1 dimensions"),
        ({"grad": np.ones((4, 3))}, TypeError, "grad has dtype float64"),
        ({"exp_avg_sq": np.ones((5, 3), "f")}, ValueError, "exp_avg_sq must have the shape"),
        ({"exp_avg": read_only(np.ones((4, 3), "f"))}, ValueError, "exp_avg is read-only"),
        ({"exp_avg": None}, TypeError, "exp_avg must be a numpy array"),
        ({"exp_avg": "exp_avg_sq"}, ValueError, "share memory"),
        ({"step": 0}, ValueError, "counts from 1"),
        ({"beta2": 1.0}, ValueError, "beta2"),
        ({"lr": np.nan}, ValueError, "lr, eps"),
    ],
)
def test_adam_refuses_bad_arguments_and_changes_nothing(change, error, message):
    given = {name: np.ones((4, 3), "f") for name in ("param", "grad", "exp_avg", "exp_avg_sq")}
    change = {key: given[v] if isinstance(v, str) else v for key, v in change.items()}
    with pytest.raises(error, match=message):
        arrays.adam_step(**given | {"step": 1, "lr": 0.1, "beta2": 0.9} | change)
    assert all((array == 1).all() for array in given.values())


def moe_arguments(tokens=5, experts=4, inner=48, dim=40):
    tensors = {"x": torch.randn(tokens, dim), "gate": torch.randn(experts, dim) / dim**0.5}
    tensors |= random_experts(experts, inner, dim)._asdict()
    return {name: t.numpy() for name, t in tensors.items() if t is not None} | {"top_k": 2}


@given(
    tokens=st.sampled_from([0, 1, 2, 7, 300]),
    experts=st.sampled_from([2, 5]),
    inner=st.sampled_from([128, 129, 600]),
    dim=st.sampled_from([128, 191, 2100]),
    seed=st.integers(0, 99),
)
def test_moe_matches_float64_and_has_the_layers_bits(tokens, experts, inner, dim, seed):
    torch.manual_seed(seed)
    given = moe_arguments(tokens, experts, inner, dim)
    y = torch.from_numpy(arrays.moe_feed_forward(**given))
    x, gate, *weights = (torch.from_numpy(array) for array in list(given.values())[:-1])
    layer = MoEFeedForward(dim, inner, experts, 2)
    layer.load_state_dict(dict(zip(layer.state_dict(), (gate, *weights), strict=True)))
    assert torch.equal(y, layer(x))
    if tokens:
        expected = reference.experts(x, *reference.route(x, gate, 2), layer.cond_ffn.tensors())
        assert worst_error(y, expected) <= 1e-5


def test_moe_on_mapped_halves_in_float64_from_a_users_own_function(tmp_path):
    given = moe_arguments()
    given["x"][1, 3] = np.nan
    expected = arrays.moe_feed_forward(**given)
    np.save(tmp_path / "both.npy", np.concatenate([given["w1"], given["w3"]], 1))
    given["w1"], given["w3"] = np.split(np.load(tmp_path / "both.npy", mmap_mode="r"), 2, 1)
    given |= {name: given[name].astype("d") for name in ("x", "gate", "scales2")}

    @numba.njit
    def twice(*arguments):
        return 2 * arrays.moe_feed_forward(*arguments)

    y = twice(*given.values())
    assert y.dtype == np.float64
    assert np.isnan(y).all(1).tolist() == [False, True, False, False, False]
    np.testing.assert_allclose(y, 2 * expected, rtol=1e-6)


def test_a_users_own_function_can_step():
    @numba.njit
    def descend(param):
        m, v = np.zeros_like(param), np.zeros_like(param)
        for step in range(1, 301):
            arrays.adam_step(param, 2 * (param - 3), m, v, step, lr=0.1)

    descend(param := np.zeros(5))
    np.testing.assert_allclose(param, 3, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda a: a[:, 1:].copy(), ValueError, "x must be"),
        ("x", lambda a: a[0], ValueError, "x has 1 dimensions"),
        ("gate", lambda a: a[1:], ValueError, "gate must be"),
        ("w1", lambda a: a.astype("f"), TypeError, "w1 has dtype float32"),
        ("w2", lambda a: a[1:], ValueError, r"w2 \[experts"),
        ("w2", np.asfortranarray, ValueError, "read in place"),
        ("scales3", lambda a: a[1:], ValueError, "scales3 must be"),
        ("top_k", lambda _: 5, ValueError, "top_k must be from 1"),
        ("top_k", float, TypeError, "top_k must be an integer"),
    ],
)
def test_moe_refuses_bad_arguments(name, change, error, message):
    given = moe_arguments()
    with pytest.raises(error, match=message):
        arrays.moe_feed_forward(**given | {name: change(given[name])})


def test_quantize_follows_the_stored_formats_rule():
    weight = read_only(np.random.default_rng(0).normal(size=(2, 700, 500)).astype("f"))[:, ::-1]
    codes, scales = arrays.quantize(weight)
    np.testing.assert_array_equal(scales, np.abs(weight).max(-1) / np.float32(127.5))
    np.testing.assert_array_equal(codes, np.clip(np.round(weight / scales[..., None]), -128, 127))
    with pytest.raises(ValueError, match="inf or NaN"):
        arrays.quantize(np.full((2, 2), np.nan))


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_no_setting_changes(tmp_path):
    code = """
        import multiprocessing, numba.core.event, numpy as np, torch
        from numbakern import arrays, codegen, optim
        torch.set_num_threads(3)
        codegen.ahead.listeners.append((compiled := []).append)
        with numba.core.event.install_recorder("numba:compile") as recorder:
            arrays.adam_step(p := np.ones(3), np.ones(3), np.zeros(3), np.zeros(3), 1, 0.5)
            (w, s), x = arrays.quantize(np.ones((4, 8, 8))), np.ones((1, 8))
            y = arrays.moe_feed_forward(x, np.ones((4, 8)), w, w, w, s, s, s, 2)
            (param := torch.ones(100_000)).grad = torch.ones(100_000)
            optim.FusedSGD([param], lr=0.5).step()
        settings = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
        print(bool(compiled or recorder.buffer), round(p[0], 3), round(y[0, 0]), *settings)
    """
    where = {"NUMBAKERN_CACHE_DIR": tmp_path, "NUMBAKERN_BACKEND": "numba"}
    assert run_python(code, NUMBA_DISABLE_JIT=1, **where) == "True 0.5 506 3 None\n"
    assert run_python(code, **where) == "False 0.5 506 3 None\n"


@pytest.mark.parametrize("layer", ["workqueue", "omp"])
@pytest.mark.slow
def test_threads_and_a_forked_child_never_start_numbas_layer(layer):
    code = """
        import multiprocessing, numba, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from numbakern import arrays
        w, s = arrays.quantize(np.ones((4, 256, 256)))
        x, gate = np.full((8, 256), 1 / 256), np.ones((4, 256))

        def work(_=None):
            param, moments = np.ones(300_000), np.zeros((2, 300_000))
            arrays.adam_step(param, np.ones(300_000), *moments, 1, 0.5)
            y = arrays.moe_feed_forward(x, gate, w, w, w, s, s, s, 2)
            np.testing.assert_allclose(param, 0.5, rtol=1e-6)
            np.testing.assert_allclose(y, 256 / (1 + np.exp(-1)), rtol=0.02)

        work()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(64)))
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join(60)
        print(child.exitcode, numba.np.ufunc.parallel._is_initialized)
    """
    assert run_python(code, NUMBA_THREADING_LAYER=layer) == "0 False\n"
