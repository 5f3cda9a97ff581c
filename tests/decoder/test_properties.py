"""The decoder against its reference in float64. test_targets.py runs this for each CPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numbakern.decoder import Decoder, model, reference
from numbakern.decoder.cache import FixedLayer
from tests.decoder.models import inputs, random_model
from tests.support import worst_error

OPTIONS = {
    "heads": st.sampled_from([(1, 1), (4, 2), (3, 1), (10, 2)]),
    "window": st.sampled_from([None, 1, 5, 70]),
    "sinks": st.booleans(),
    "normed": st.sampled_from([None, "each", "all"]),
    "reordered": st.booleans(),
    "biased": st.booleans(),
    "shared": st.sampled_from([None, "plain", "gated"]),
    "renormalize": st.booleans(),
    "neighbours": st.booleans(),
    "table": st.booleans(),
    "rank": st.sampled_from([0, 0, 5]),
}


@pytest.mark.parametrize("width", [6, 64])
@settings(max_examples=settings().max_examples // 2)
@given(
    options=st.fixed_dictionaries(OPTIONS),
    steps=st.lists(st.sampled_from([1, 1, 3, 5, 33, 150]), min_size=1, max_size=4),
    padding=st.sampled_from([[0], [0, 0], [2, 0, 70]]),
    seed=st.integers(0, 99),
)
def test_any_way_of_feeding_tokens_matches_float64(width, options, steps, padding, seed):
    torch.manual_seed(seed)
    description = random_model(width=width, **options)
    (ids, positions, mask), decoder = inputs(padding, sum(steps)), Decoder(description)
    cache, pieces = decoder.new_cache(len(ids)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "SPLIT_TOKENS", 40)
        patch.setattr(model, "CHUNK_ROWS", 100)
        for new, places in zip(ids.split(steps, 1), positions.split(steps, 1), strict=True):
            seen = mask[:, : cache.length + new.shape[1]]
            pieces.append(decoder(new, cache, positions=places, mask=seen, keep=None))
    assert (
        worst_error(torch.cat(pieces, 1), reference.logits(description, ids, positions, mask))
        < 2e-5
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_cache_costs_only_its_rounding(dtype):
    description, (ids, positions, mask) = random_model(experts=2), inputs([0], 30)
    decoder = Decoder(description)
    cache = decoder.new_cache(dtype=dtype)
    logits = torch.cat([decoder(part, cache, keep=None) for part in ids.split([28, 1, 1], 1)], 1)
    error = worst_error(logits, reference.logits(description, ids, positions, mask))
    assert 1e-5 < error < 2 * torch.finfo(dtype).eps


def test_a_rotary_table_and_a_fixed_cache_are_not_overrun():
    decoder, ids = Decoder(random_model(table=True)), torch.tensor([[1, 2]])
    for first in (-1, 599):
        with pytest.raises(ValueError, match="the rotary table has 600 rows"):
            decoder(ids, positions=torch.tensor([[first, first + 1]]))
    cache, shape = decoder.new_cache(), (1, 2, 1, 64)
    cache.layers = [FixedLayer(*torch.zeros(2, *shape), shape, cache.dtype)] * 2
    with pytest.raises(ValueError, match="no room for 2 tokens after 0"):
        decoder(ids, cache)
