"""The blocks beyond plain attention and experts, against their references in float64."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numbakern.decoder import Decoder, Feed, Linear, reference
from numbakern.decoder.description import tensors_in
from tests.decoder.models import KINDS, in_steps, inputs, random_hybrid
from tests.support import worst_error

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
@settings(max_examples=max(settings().max_examples // 6, 4))
@given(
    steps=st.lists(st.sampled_from([1, 1, 2, 5, 14, 75]), min_size=1, max_size=4),
    padding=st.sampled_from([[0], [0, 0], [2, 0, 20]]),
    rank=st.sampled_from([0, 3]),
    seed=st.integers(0, 99),
)
def test_any_way_of_feeding_tokens_matches_float64(kind, steps, padding, rank, seed):
    torch.manual_seed(seed)
    description = random_hybrid(kind, rank=rank)
    (ids, positions, mask), decoder = inputs(padding, sum(steps)), Decoder(description)
    pieces = in_steps(decoder, ids, positions, mask, steps, split_tokens=64)
    expected = reference.logits(description, ids, positions, mask)
    assert worst_error(torch.cat(pieces, 1)[mask], expected[mask]) < 5e-5


@each_kind
def test_the_same_bits_on_one_thread_and_from_pickles(kind):
    torch.manual_seed(0)
    decoder, (ids, *_) = Decoder(random_hybrid(kind)), inputs([0, 0], 150)
    caches = [decoder.new_cache(), decoder.new_cache()]
    decoder.step([Feed(ids[0, :140], caches[0]), Feed(ids[1, :3], caches[1])])
    twin, others = pickle.loads(pickle.dumps((decoder, caches)))
    expected = decoder.step([Feed(ids[0, 140:141], caches[0]), Feed(ids[1, 3:], caches[1], 5)])
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        found = twin.step([Feed(ids[0, 140:141], others[0]), Feed(ids[1, 3:], others[1], 5)])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(found, expected)


@each_kind
def test_no_tensor_can_shrink_unnoticed(kind):
    """Each is cut short in turn."""
    decoder = Decoder(description := random_hybrid(kind, rank=2))
    for tensor in {id(t): t for t in tensors_in(description.blocks)}.values():
        whole, tensor.data = tensor.data, tensor.data[:-1]
        with pytest.raises((ValueError, TypeError), match=r"blocks\[\d\]|resized|cache is not for"):
            decoder(torch.tensor([[1]]))
        tensor.data = whole
    description.check()


@pytest.mark.parametrize("rows", [(range(50, 67),), (range(-1, 3),), (range(0),)])
def test_rows_outside_a_fused_layer_are_refused(rows):
    with pytest.raises(ValueError, match=r"part\.rows must be some of its 66 rows"):
        Linear(torch.ones(66, 4), rows=rows).check("part", None, 4)


def test_keys_that_no_earlier_block_keeps_are_not_read():
    description = random_hybrid("shared keys")
    decoder = Decoder(description._replace(blocks=description.blocks[1:]))
    with pytest.raises(ValueError, match="reuses_keys needs an earlier block"):
        decoder(torch.tensor([[1]]))
