"""The families with more than attention and experts, against transformers' float model."""

import copy

import pytest
import torch

import numbakern
from numbakern.decoder import Decoder, Feed, reference
from numbakern.integrations.transformers.native import which_path
from numbakern.models import families
from numbakern.models.checkpoint import Folder
from numbakern.models.options import Loaded, Options
from tests.integrations.test_native import assert_close, both_ways, generated, turned_off
from tests.tiny_families import NEWER
from tests.tiny_gguf import original

IDS = torch.randint(3, 160, (2, 40), generator=torch.Generator().manual_seed(1))
IDS[0, 20] = IDS[1, 3] = 7  # which ends a text, for n-grams
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
each_family = pytest.mark.parametrize("family", NEWER)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def float_decoder(model, folder):
    model.save_pretrained(folder)
    checkpoint = Folder(folder)
    tensors = Loaded(checkpoint, Options.of(modules_to_not_convert=["*"]))
    return Decoder(families.describe(checkpoint.config, tensors, tensors.dtype))


@each_family
def test_ragged_steps_and_the_reference_give_the_float_logits(family, tmp_path):
    decoder = float_decoder(model := original(family), tmp_path)
    expected, caches, found = model(IDS).logits, [decoder.new_cache() for _ in IDS], [[], []]
    for counts in [(11, 1), (1, 2), (1, 20), (3, 1), (23, 1), (1, 15)]:
        feeds = [
            Feed(ids[cache.length :][:count], cache, count, len(ids) - cache.length - count)
            for ids, cache, count in zip(IDS, caches, counts, strict=True)
        ]
        for own, logits in zip(found, decoder.step(feeds).split(counts), strict=True):
            own.append(logits)
    assert_close(torch.stack([torch.cat(own) for own in found]), expected)
    positions, mask = torch.arange(40).expand(2, -1), torch.ones(2, 40, dtype=torch.bool)
    assert_close(reference.logits(decoder.description, IDS, positions, mask), expected)

    mask[0, :5] = mask[1, 9:12] = False
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = model(IDS, attention_mask=mask, position_ids=positions).logits[mask]
    assert_close(decoder(IDS, positions=positions, mask=mask, keep=None)[mask], expected)
    assert_close(reference.logits(decoder.description, IDS, positions, mask)[mask], expected)


@each_family
def test_a_cache_goes_back_to_where_it_was_saved(family, tmp_path):
    decoder = float_decoder(original(family), tmp_path)
    decoder(IDS[:1, :15], cache := decoder.new_cache())
    cache.save()
    expected = decoder(IDS[:1, 15:], cache, keep=None)
    decoder(IDS[1:].repeat(1, 5), cache)
    assert torch.equal(decoder(IDS[:1, 15:], cache.fork(15), keep=None), expected)
    cache.crop(0)
    assert torch.equal(decoder(IDS[1:], cache), decoder(IDS[1:]))


@each_family
def test_a_loaded_model_generates_natively_and_shares_its_cache(family, tmp_path, native_calls):
    original(family).save_pretrained(tmp_path)
    model, _ = numbakern.load(tmp_path)
    assert which_path(model) == "the native decoder"
    ours, theirs = both_ways(lambda: generated(model))
    assert torch.equal(ours[0], theirs[0])
    assert_close(ours[1], theirs[1])
    assert len(native_calls) == 9
    options = {"max_new_tokens": 9, "do_sample": False, "eos_token_id": None}
    assert torch.equal(*both_ways(lambda: model.generate(IDS[:, :4], **options)))

    with turned_off():
        expected = model(IDS).logits
    cache = model(IDS[:, :11]).past_key_values
    for number, (start, stop) in enumerate(
        [(11, 12), (12, 17), (17, 18), (18, 21), (21, 22), (22, 40)]
    ):
        if number in (2, 3):
            with turned_off():
                logits = model(IDS[:, start:stop], past_key_values=cache).logits
        else:
            assert_close(
                model(IDS[:, start:], past_key_values=copy.deepcopy(cache)).logits,
                expected[:, start:],
            )
            logits = model(IDS[:, start:stop], past_key_values=cache).logits
        assert_close(logits, expected[:, start:stop])
    assert len(native_calls) == 9 + 9 + 9
