"""The decoder against its reference in float64. test_targets.py runs this for each CPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numbakern.decoder import Decoder, Feed, Linear, reference
from numbakern.decoder.kernels import attending
from tests.decoder.models import in_steps, inputs, random_model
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
    pieces = in_steps(decoder, ids, positions, mask, steps, split_tokens=160)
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


def test_a_rotary_table_is_not_overrun():
    decoder, ids = Decoder(random_model(table=True)), torch.tensor([[1, 2]])
    for first in (-1, 599):
        with pytest.raises(ValueError, match="the rotary table has 600 rows"):
            decoder(ids, positions=torch.tensor([[first, first + 1]]))


@settings(max_examples=settings().max_examples // 2)
@given(
    options=st.fixed_dictionaries(OPTIONS),
    steps=st.lists(
        st.lists(st.sampled_from([0, 1, 1, 4, 5, 70]), min_size=4, max_size=4).filter(any),
        min_size=1,
        max_size=4,
    ),
    seed=st.integers(0, 99),
)
def test_a_sequence_does_not_depend_on_what_shares_its_steps(options, steps, seed):
    torch.manual_seed(seed)
    decoder = Decoder(description := random_model(**options))
    whole = [inputs([0], sum(counts)) for counts in zip(*steps, strict=True)]
    exact = [reference.logits(description, *one)[0] if one[0].numel() else None for one in whole]
    caches = [decoder.new_cache() for _ in whole]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attending, "SPLIT_TOKENS", 160)
        for counts in steps:
            feeds, expected = [], []
            for count, (ids, *_), logits, cache in zip(counts, whole, exact, caches, strict=True):
                if count:
                    stop, keep = cache.length + count, min(count, 2)
                    feeds.append(Feed(ids[0, cache.length : stop].tolist(), cache, keep))
                    expected.append(logits[stop - keep : stop])
            assert worst_error(decoder.step(feeds), torch.cat(expected)) < 2e-5


@pytest.mark.parametrize("part", ["key", "value"])
@pytest.mark.parametrize("steps", [[9, 1], [1] * 10])
def test_a_half_cache_widens_for_what_it_cannot_hold_and_only_in_that_sequence(part, steps):
    description = random_model(experts=2)
    embedding = description.embedding.dequantize()
    embedding[:, 0], embedding[7, 0] = 0, 50  # a channel that only token 7 has
    (block, *others), weight = description.blocks, torch.randn(128, 40) / 6
    weight[3, 0] = 70_000
    block = block._replace(body=block.body._replace(**{part: Linear(weight)}))
    description = description._replace(embedding=embedding, blocks=(block, *others))
    decoder, ids = Decoder(description), torch.arange(10) + torch.tensor([[20], [2]])
    caches = [decoder.new_cache(dtype=torch.float16) for _ in ids]
    for pieces in ids.split(steps, 1):
        logits = decoder.step([*map(Feed, pieces, caches)])
    exact = reference.logits(description, ids, *inputs([0, 0], 10)[1:])[:, -1]
    assert worst_error(logits, exact) < 2 * torch.finfo(torch.float16).eps
    assert [cache.states[0].keys.dtype for cache in caches] == [torch.float16, torch.float32]
