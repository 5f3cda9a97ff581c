import copy
import pickle

import pytest
import torch

from numbakern.decoder import Decoder, Feed, Linear, Norm, reference
from numbakern.decoder.states import keys
from tests.decoder.models import VOCABULARY, inputs, random_model
from tests.support import worst_error


def fed(decoder, ids, steps):
    past = decoder.new_cache(len(ids))
    return torch.cat([decoder(part, past, keep=None) for part in ids.split(steps, 1)], 1)


@pytest.mark.parametrize("rounding", [torch.int16, None])
def test_mixed_weight_formats_err_only_by_the_rounding_of_activations(rounding):
    formats = ("Q4_K", "Q8_0", "BF16", "Q6_K", "Q8_0")
    model = random_model(formats, 256, experts=2, reordered=True, activation_dtype=rounding)
    given = inputs([0, 0], 12)
    ours, exact = fed(Decoder(model), given[0], [9, 2, 1]), reference.logits(model, *given)
    if rounding:
        assert worst_error(ours, exact) < 5e-4
    else:  # layer by layer in float32, the reference rounds the same values, give or take a few
        rounded = reference.logits(model, *given, torch.float32).double()
        assert worst_error(ours, rounded) < worst_error(rounded, exact) / 4


def test_the_same_bits_at_any_thread_count(set_threads):
    decoder, ids, results = Decoder(random_model(dim=128)), inputs([0], 1102)[0], []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(fed(decoder, ids, [1100, 1, 1]))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("keep", [1, 3, 600, 9999])
def test_keep_gives_the_last_tokens(keep):
    decoder, ids = Decoder(random_model()), inputs([0, 0], 700)[0]
    assert torch.equal(decoder(ids, keep=keep), decoder(ids, keep=None)[:, -keep:])


def test_a_cache_is_cropped_copied_and_forgets_what_left_the_window(monkeypatch):
    monkeypatch.setattr(keys, "SPARE_TOKENS", 0)
    decoder, ids = Decoder(random_model(window=4)), inputs([0], 60)[0]
    expected, past = decoder(ids, keep=None).double(), decoder.new_cache()
    decoder(torch.cat([ids[:, :5], ids[:, 50:]], 1), past)
    past.crop(5)
    for other in (copy.deepcopy(past), pickle.loads(pickle.dumps(past)), past):
        logits = [copy.deepcopy(decoder)(ids[:, 5:6], other)]
        logits += [decoder(token, other) for token in ids[:, 6:].split(1, 1)]
        assert worst_error(torch.cat(logits, 1), expected[:, 5:]) < 1e-5
    assert past.states[0].keys.shape[2] < 20 < past.states[1].keys.shape[2]
    with pytest.raises(ValueError, match="window has moved past"):
        past.crop(5)


def test_weights_that_move_or_shrink_are_noticed():
    model, ids = random_model(), inputs([0], 3)[0]
    before = (decoder := Decoder(model))(ids)
    model.norm.weight.data = 2 * model.norm.weight
    torch.testing.assert_close(decoder(ids), 2 * before)
    model.norm.weight.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match=r"norm\.weight needs 160 bytes"):
        decoder(ids)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ids": torch.tensor([[1, VOCABULARY]])}, IndexError, "ids holds 50"),
        ({"ids": torch.tensor([[-1]])}, IndexError, "ids holds -1"),
        ({"ids": torch.tensor([1])}, ValueError, "ids has shape"),
        ({"ids": torch.ones(1, 2)}, TypeError, "ids has dtype"),
        ({"ids": torch.tensor([[1], [2]])}, ValueError, "a batch of 2"),
        ({"mask": torch.ones(1, 2, dtype=torch.bool)}, ValueError, r"must have \[1, 5\]"),
        ({"positions": torch.arange(3)[None]}, ValueError, "positions has shape"),
        ({"keep": 0}, ValueError, "keep is 0"),
    ],
)
def test_a_bad_call_leaves_the_cache_as_it_was(arguments, error, message):
    decoder, ids = Decoder(random_model()), inputs([0], 5)[0]
    decoder(ids[:, :3], past := decoder.new_cache())
    with pytest.raises(error, match=message):
        decoder(**{"ids": ids[:, 3:], "cache": past} | arguments)
    torch.testing.assert_close(decoder(ids[:, 3:], past), decoder(ids))


def with_body(model, number, **changes):
    blocks = list(model.blocks)
    blocks[number] = blocks[number]._replace(body=blocks[number].body._replace(**changes))
    return model._replace(blocks=tuple(blocks))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m._replace(norm=Norm(torch.ones(39))), r"norm\.weight has shape \[39\]"),
        (lambda m: m._replace(frequencies=torch.ones(24)), "not whole groups of heads of 48"),
        (lambda m: m._replace(head=Linear(torch.ones(40, 50).T)), "read in place"),
        (lambda m: with_body(m, 0, value=Linear(torch.ones(64, 40))), r"blocks\[0\]\.value"),
        (lambda m: with_body(m, 0, sinks=torch.ones(3)), "sinks has shape"),
        (lambda m: with_body(m, 0, window=0), "window is 0"),
        (lambda m: with_body(m, 1, chosen=6), "there are 5 experts"),
        (lambda m: with_body(m, 1, router=Linear(torch.ones(9, 40))), r"experts\.gate"),
        (lambda m: with_body(m, 3, activation="swish"), "activation is"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Decoder(change(random_model()))


def test_a_saved_length_is_restored_forked_and_dropped(monkeypatch):
    monkeypatch.setattr(keys, "SPARE_TOKENS", 0)
    decoder, ids = Decoder(random_model(window=4)), inputs([0], 60)[0]
    expected, past = decoder(ids[:, :12], keep=None).double(), decoder.new_cache()
    decoder(ids[:, :9], past)
    past.save()
    for token in ids[:, 20:].split(1, 1):
        decoder(token, past)
    assert [past.nearest(n) for n in (8, 9, 20, 49)] == [0, 9, 9, 49]
    fork = past.fork(9)
    assert worst_error(decoder(ids[:, 9:12], fork, keep=None), expected[:, 9:]) < 1e-5
    before = past.nbytes
    past.drop(9)
    assert (past.length, past.nearest(20), fork.saved) == (49, 0, [9])
    assert past.nbytes < before
    past.crop(0)
    assert worst_error(decoder(ids[:, :12], past, keep=None), expected) < 1e-5


def test_a_bad_step_changes_no_cache():
    decoder = Decoder(random_model())
    good, other = Feed([1, 2], decoder.new_cache()), decoder.new_cache()
    for bad, error, message in (
        (Feed([VOCABULARY], other), IndexError, "ids holds 50"),
        (Feed([], other), ValueError, "some integers"),
        (Feed([1.0], other), ValueError, "some integers"),
        (Feed([1], other, 2), ValueError, "keep is 2"),
        (Feed([1], None), ValueError, "use new_cache"),
        (good, ValueError, "a cache each"),
    ):
        with pytest.raises(error, match=message):
            decoder.step([good, bad])
    assert good.cache.length == other.length == 0
