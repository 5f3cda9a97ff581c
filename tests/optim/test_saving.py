import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as distributed
from torch.testing import assert_close

from numbakern.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedSGD, fuse
from numbakern.optim.checkpoint import LoadPlanner
from tests.support import parameter, train, twins

KINDS = [
    (FusedAdamW, {"amsgrad": True}),
    (FusedSGD, {"momentum": 0.9, "dampening": 0.5}),
    (FusedAdagrad, {}),
]
PRECISIONS = [
    (torch.float16, {}),
    (torch.float16, {"master_weights": True}),
    (torch.bfloat16, {"master_weights": True, "max_grad_norm": 1.0}),
    (torch.bfloat16, {"stochastic_rounding": True, "seed": 5}),
    (torch.bfloat16, {"state_dtype": torch.float32}),
    (torch.float32, {"state_dtype": torch.bfloat16}),
]


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("dtype", "options"), PRECISIONS)
@pytest.mark.parametrize(("kind", "arguments"), KINDS)
def test_a_resumed_run_has_the_same_bits(kind, arguments, dtype, options):
    whole = [parameter(33, 7, dtype=dtype), parameter(5, dtype=dtype)]
    resumed = twins(whole)
    train(kind(whole, **arguments, **options), 6)
    first, second = (
        kind(resumed, **arguments, **options),
        kind(resumed),
    )  # options come with the state
    train(first, 3)
    second.load_state_dict(through_a_file(first.state_dict()))
    train(second, 3, first=3)
    assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "arguments"), KINDS)
def test_state_moves_to_torch_and_back(kind, arguments):
    params = [parameter(2, 3, 4, 5)]
    copies, previous = twins(params), None
    params[0].data = params[0].data.to(memory_format=torch.channels_last)
    train(kind._torch_class(copies, **arguments), 6)
    for turn, cls in enumerate((kind, kind._torch_class, kind)):
        optimizer = cls(params, **arguments)
        if previous:
            optimizer.load_state_dict(through_a_file(previous.state_dict()))
        train(optimizer, 2, first=2 * turn)
        previous = optimizer
    assert_close(params, copies)


def test_loading_torchs_state_keeps_our_options_and_copies_the_tensors():
    params = [parameter(9, dtype=torch.bfloat16)]
    theirs, ours = torch.optim.Adam(params, fused=True), FusedAdam(params, master_weights=True)
    train(theirs, 1)
    before = copy.deepcopy(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    train(ours, 1)
    assert ours.state[params[0]]["master_low_bits"].any()
    assert_close(theirs.state_dict()["state"], before["state"])


def test_low_bits_that_torch_has_cast_are_dropped():
    params = [parameter(9, dtype=torch.bfloat16)]
    ours, theirs = FusedAdam(params, master_weights=True), torch.optim.Adam(params)
    train(ours, 2)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert "master_low_bits" not in ours.state[params[0]]


@pytest.mark.parametrize("step", [2, torch.tensor(2), torch.tensor(2.0, dtype=torch.float64)])
def test_step_in_any_form(step):
    params = [parameter(9)]
    copies = twins(params)
    train(FusedAdam(copies), 3)
    optimizer = FusedAdam(params)
    train(optimizer, 2)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["step"] = step
    optimizer.load_state_dict(saved)
    train(optimizer, 1, first=2)
    assert_close(params, copies, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["state"][1].update(exp_avg=torch.ones(2, 2)), "exp_avg of parameter 1"),
        (lambda s: s["state"][1].pop("step"), "lacks"),
        (lambda s: s["param_groups"][0].update(numbakern_format=3), "upgrade numbakern"),
        (lambda s: s["param_groups"][0]["params"].pop(), "groups of sizes"),
        (lambda s: s["param_groups"][0].pop("betas"), "not one of Adam"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(spoil, message):
    optimizer = FusedAdam([parameter(3), parameter(4)], skip_nonfinite=True)
    train(optimizer, 1)
    saved = copy.deepcopy(optimizer.state_dict())
    assert saved["param_groups"][0]["numbakern_format"] == 1
    saved["param_groups"][0]["lr"] = 9
    train(optimizer, 1)
    before = copy.deepcopy(optimizer.state_dict())
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_load_hooks_see_the_whole_state():
    optimizer, seen = FusedAdam([parameter(3)]), []
    train(optimizer, 1)
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [1, 1]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))]
)
def test_a_copy_trains_and_the_original_stays(duplicate):
    model = torch.nn.Linear(9, 9).bfloat16()
    optimizer = FusedAdam(model.parameters(), lr=0.1, master_weights=True, max_grad_norm=1.0)
    train(optimizer, 3)
    before, (other_model, other) = model.weight.clone(), duplicate((model, optimizer))
    train(other, 2)
    assert torch.equal(model.weight, before)
    train(optimizer, 2)
    assert torch.equal(model.weight, other_model.weight)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("kind", "arguments", "options"),
    [
        (FusedAdamW, {}, {"max_grad_norm": 1.0, "skip_nonfinite": True}),
        (FusedAdamW, {}, {"master_weights": True, "ema_decay": 0.9}),
        (FusedAdamW, {}, {"master_weights": True, "state_dtype": torch.int8}),
        (FusedSGD, {"momentum": 0.9}, {"stochastic_rounding": True, "seed": 4}),
    ],
)
def test_torchs_distributed_checkpoint_loads_with_our_options(
    tmp_path, kind, arguments, options, is_flat
):
    how = {"options": distributed.StateDictOptions(flatten_optimizer_state_dict=is_flat)}
    model, twin = (torch.nn.Linear(64, 64).bfloat16() for _ in range(2))
    train(theirs := kind._torch_class(model.parameters(), **arguments), 2)
    saved = distributed.get_optimizer_state_dict(model, theirs, **how)
    dcp.save({"optim": saved}, checkpoint_id=tmp_path)
    train(ours := kind(twin.parameters(), **arguments, **options), 5)  # none of which may be left
    twin.load_state_dict(model.state_dict())
    state = distributed.get_optimizer_state_dict(twin, ours, **how)
    dcp.load({"optim": state}, checkpoint_id=tmp_path, planner=LoadPlanner())
    distributed.set_optimizer_state_dict(twin, ours, state, **how)
    for optimizer in (ours, fuse(theirs, **options)):
        train(optimizer, 2, first=2)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=0)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_may_lack_our_keys_and_no_others(tmp_path):
    params = [parameter(4)]
    train(theirs := torch.optim.AdamW(params), 2)
    train(optimizer := FusedAdamW(params, ema_decay=0.9), 1)
    dcp.save({"optim": theirs}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"optim": optimizer}, checkpoint_id=tmp_path)
    dcp.load({"optim": optimizer}, checkpoint_id=tmp_path, planner=LoadPlanner())
    assert_close(optimizer.state[params[0]], theirs.state[params[0]])
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.* trainer\.step"):
        dcp.load(
            {"optim": optimizer, "trainer": {"step": 0}},
            checkpoint_id=tmp_path,
            planner=LoadPlanner(),
        )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_loading_a_distributed_checkpoint_leaves_what_is_not_ours(tmp_path):
    model = torch.nn.Linear(4, 4)
    both = FusedAdamW([model.weight], ema_decay=0.9), torch.optim.AdamW([model.bias])
    for optimizer in both:
        train(optimizer, 1)
    saved = copy.deepcopy(distributed.get_optimizer_state_dict(model, both))
    del saved["state"]["bias"]["step"]
    dcp.save({"optim": saved, "own": {"state_dtype": torch.int8}}, checkpoint_id=tmp_path)
    wanted = {"optim": distributed.get_optimizer_state_dict(model, both)}
    wanted["own"] = {"state_dtype": torch.int8}
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.* optim\.state\.bias\.step"):
        dcp.load(wanted, checkpoint_id=tmp_path, planner=LoadPlanner())
    assert not isinstance(wanted["own"]["state_dtype"], str)  # as we name our own


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_planner_loads_a_checkpoint_with_the_same_options(tmp_path):
    options = {"state_dtype": torch.int8, "ema_decay": 0.9, "stochastic_rounding": True}
    models = [torch.nn.Linear(64, 64).bfloat16() for _ in range(2)]
    saved, new = (FusedAdamW(model.parameters(), **options) for model in models)
    train(saved, 2)
    dcp.save(
        {"optim": distributed.get_optimizer_state_dict(models[0], saved)}, checkpoint_id=tmp_path
    )
    state = distributed.get_optimizer_state_dict(models[1], new)
    dcp.load({"optim": state}, checkpoint_id=tmp_path)
    distributed.set_optimizer_state_dict(models[1], new, state)
    assert new.state_dict()["param_groups"] == saved.state_dict()["param_groups"]
    assert_close(new.state_dict()["state"], saved.state_dict()["state"], rtol=0, atol=0)
