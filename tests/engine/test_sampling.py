"""Sampling, against transformers' processors."""

import math

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from numbakern.engine.sampling import Sampling, probabilities, sample


def filtered(scores, sampling, slack):
    """transformers' scores after its cut-offs. `slack` keeps a little more."""
    for processor in (
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or len(scores)),
        transformers.TopPLogitsWarper(min(max(sampling.top_p + slack, 0), 1)),
        transformers.MinPLogitsWarper(min(sampling.min_p * (1 - 20 * slack), 1)),
    ):
        scores = processor(None, scores[None])[0]
    return scores


def compare(logits, sampling, seen):
    """A cut-off within float32's rounding of a token may fall on either side of it."""
    penalty = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
    scores = penalty(seen[None], logits[None].float().clone())[0].double()

    def by_score(values):
        """Where top-p splits a tie, transformers leaves the choice to an unstable sort."""
        values, order = values.sort()
        return values[scores[order].argsort(stable=True)]

    result = probabilities(logits, sampling, seen)
    assert result[sample(logits, sampling, seen)] > 0
    result = by_score(result)
    fewest, most = (by_score(filtered(scores, sampling, slack)) for slack in (-1e-6, 1e-6))
    kept = result > 0
    assert kept[fewest.softmax(0) > 1e-30].all()
    assert most[kept].isfinite().all()
    # A weight above 1e-30 has an exponent within 70 of 0, which is rounded three times.
    wanted = most.masked_fill(~kept, -math.inf).softmax(0)
    torch.testing.assert_close(result, wanted, rtol=70 * 3 * 2**-24, atol=1e-30)


@settings(max_examples=400)
@given(
    size=st.sampled_from([1, 2, 15, 16, 17, 100, 1031, 5000]),
    spread=st.sampled_from([0.0, 1e-6, 1.0, 4.0, 1e4]),
    kind=st.sampled_from(["plain", "whole", "bfloat16", "masked", "outlier", "strided"]),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([1.0, 1e-6, 1e6]) | st.floats(0.1, 3),
        top_k=st.sampled_from([0, 0, 1, 2, 50, 1000, 10**30]),
        top_p=st.sampled_from([1.0, 0.0, 0.5, 0.9, 1 - 1e-9]) | st.floats(0, 1),
        min_p=st.sampled_from([0.0, 0.0, 0.05, 1.0]) | st.floats(0, 1),
        repetition_penalty=st.sampled_from([1.0, 1.3, 0.5, 1e3]),
    ),
    seed=st.integers(0, 1000),
)
def test_the_distribution_is_that_of_transformers(size, spread, kind, sampling, seed):
    torch.manual_seed(seed)
    logits = torch.randn(size) * spread
    hidden = (torch.rand(size) < 0.7) & (torch.arange(size) > 0)
    logits = {
        "plain": logits,
        "whole": logits.round(),
        "bfloat16": logits.bfloat16(),
        "masked": logits.masked_fill(hidden, -math.inf),
        "outlier": logits.masked_fill(hidden, -1e30),
        "strided": logits.repeat_interleave(2)[::2],
    }[kind]
    compare(logits, sampling, torch.randint(size, (seed % 40 + 1,)))


@pytest.mark.parametrize("top_k", [0, 50])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_vocabulary(top_k, dtype):
    logits = (torch.randn(150_001) * 3).to(dtype)
    compare(logits, Sampling(0.8, top_k, 0.9, 1e-6, 1.1), torch.randint(150_001, (500,)))


def test_draws_follow_the_probabilities_and_the_seed():
    logits, sampling, count = torch.randn(70), Sampling(1.2, 40, 0.9), 4000

    def draws(seed):
        generator = torch.Generator().manual_seed(seed)
        return torch.tensor([sample(logits, sampling, None, generator) for _ in range(count)])

    mean = probabilities(logits, sampling) * count
    assert ((draws(1).bincount(minlength=70) - mean).abs() <= 4 * mean.sqrt()).all()
    assert torch.equal(draws(1), draws(1))
    assert not torch.equal(draws(1), draws(2))


def test_temperature_zero_takes_the_first_of_the_likeliest_after_the_penalty():
    logits, sampling = torch.tensor([1.0, 4.0, 3.0, 3.0]), Sampling(0, 0, 0.1, 0, 2)
    assert sample(logits, sampling) == 1
    assert probabilities(logits, sampling, torch.tensor([1, 1])).tolist() == [0, 0, 1, 0]
    assert sample(logits, Sampling(1e-300)) == 1


@pytest.mark.parametrize("place", [0, 17, 36])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logits_that_are_no_distribution_are_refused(place, value):
    logits = torch.randn(37)
    logits[place] = value
    for bad in (logits, torch.full((37,), -math.inf)):
        for sampling in (Sampling(), Sampling(0), Sampling(top_k=3)):
            with pytest.raises(ValueError, match="NaN or"):
                sample(bad, sampling)


def test_bad_arguments_are_named():
    for name, values in {
        "temperature": [-1, math.nan, math.inf, "1"],
        "top_k": [-1, 2.5],
        "top_p": [-0.1, 1.1],
        "min_p": [2],
        "repetition_penalty": [0],
    }.items():
        for value in values:
            with pytest.raises(ValueError, match=f"{name} is"):
                Sampling(**{name: value})
    for logits in (torch.ones(2, 3), torch.ones(0), torch.arange(3), torch.ones(3, device="meta")):
        with pytest.raises(ValueError, match="logits is"):
            sample(logits, Sampling())
    for seen in ([3], [-1], [0.5], [[0]]):
        with pytest.raises(ValueError, match="seen"):
            sample(torch.ones(3), Sampling(repetition_penalty=2), torch.tensor(seen))
