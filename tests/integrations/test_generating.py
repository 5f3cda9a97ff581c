"""Our loop over tokens gives what transformers' gives, and stands aside if anyone could tell."""

import copy
from functools import wraps

import peft
import pytest
import torch
from transformers import DynamicCache, GenerationMixin, TextStreamer

from numbakern.integrations.transformers.native import _compat, generating
from synthetic.models import TOKENS
from tests.integrations.test_native import LORA, MASK, quantised


@pytest.fixture
def loops(monkeypatch):
    calls, real = [], generating._generate
    monkeypatch.setattr(generating, "_generate", lambda *args: calls.append(1) or real(*args))
    monkeypatch.setattr(generating, "STRETCH", 4)
    return calls


def unchanged(ids, scores):
    """A caller's own processor, and so a way to transformers' loop."""
    return scores


def generate(model, ids=TOKENS, **options):
    torch.manual_seed(1)
    usual = {"attention_mask": MASK, "max_new_tokens": 14, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(input_ids=ids, return_dict_in_generate=True, **usual | options)


def assert_same(ours, theirs):
    assert (type(ours), list(ours)) == (type(theirs), list(theirs))
    assert torch.equal(ours.sequences, theirs.sequences)
    for own, other in zip(ours[1].layers, theirs[1].layers, strict=True):
        assert own.get_seq_length() == other.get_seq_length()
        assert torch.equal(torch.cat([own.keys, own.values]), torch.cat([other.keys, other.values]))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_mask": None},
        {"attention_mask": MASK.long()},
        {"position_ids": torch.arange(12)[None] * 2},
        {"do_sample": True, "top_p": 0.9, "temperature": 2.0},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "eos_token_id": list(range(0, 160, 5)), "min_new_tokens": 2},
        {"max_new_tokens": 1},
        {"prefill_chunk_size": 5},
    ],
    ids=str,
)
def test_the_tokens_and_the_cache_are_those_of_transformers_loop(family, options, loops):
    model = quantised(family)
    theirs = generate(model, logits_processor=[unchanged], **options)
    assert not loops
    assert_same(generate(model, **options), theirs)
    assert loops == [1]


def test_a_row_that_ends_early_is_padded(loops):
    model = quantised("llama")
    end = int(generate(model).sequences[0, 14])
    ours = generate(model, eos_token_id=end)
    assert_same(ours, generate(model, eos_token_id=end, logits_processor=[unchanged]))
    assert ours.sequences[0, 15:].tolist() == [0] * 11


def test_a_kept_cache_carries_on_with_an_adapter_and_a_streamer(loops, capsys):
    class Numbers:
        def decode(self, tokens):
            return "".join(f"{token} " for token in tokens)

    model = peft.get_peft_model(quantised("qwen2"), copy.deepcopy(LORA)).eval()
    alone = {"attention_mask": None, "past_key_values": DynamicCache(config=model.config)}
    first = generate(model, TOKENS[:1], max_new_tokens=5, **alone).sequences
    ours = generate(model, first, max_new_tokens=9, streamer=TextStreamer(Numbers()), **alone)
    assert loops == [1, 1]
    assert capsys.readouterr().out.split() == [str(token) for token in ours.sequences[0].tolist()]
    whole = generate(model, TOKENS[:1], attention_mask=None, logits_processor=[unchanged])
    assert_same(ours, whole)


def test_an_interrupt_leaves_the_cache_with_what_was_computed(monkeypatch):
    model, cache, real, left = quantised("llama"), DynamicCache(), generating._choose, [3]

    def choose(*args):
        left[0] -= 1
        if not left[0]:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(generating, "_choose", choose)
    with pytest.raises(KeyboardInterrupt):
        generate(model, past_key_values=cache)
    assert cache.get_seq_length() == 14


@pytest.mark.parametrize("watcher", ["hook", "inputs", "forward", "streamer", "prefix"])
def test_code_that_runs_at_each_token_still_does(watcher, loops, monkeypatch):
    model, seen, options = quantised("llama"), [], {}

    def noting(real):
        return lambda *args, **kwargs: seen.append(1) or real(*args, **kwargs)

    class Noting(TextStreamer):
        put, end = noting(lambda *_: None), lambda _: None

    if watcher == "hook":
        model.register_forward_hook(noting(lambda *_: None))
    elif watcher in ("inputs", "forward"):
        name = "forward" if watcher == "forward" else "prepare_inputs_for_generation"
        monkeypatch.setattr(
            type(model), name, wraps(real := getattr(type(model), name))(noting(real))
        )
    elif watcher == "streamer":
        options["streamer"] = Noting(None)
    else:
        options["prefix_allowed_tokens_fn"] = noting(lambda *_: [5])
    generate(model, **options)
    assert (loops, len(seen) >= 14) == ([], True)


def test_a_transformers_whose_loop_reads_a_new_setting_keeps_it(monkeypatch):
    assert "_sample" in vars(generating.with_short_loop(GenerationMixin))
    monkeypatch.setattr(_compat, "_LOOP_SETTINGS", _compat._LOOP_SETTINGS - {"do_sample"})
    assert "_sample" not in vars(generating.with_short_loop(GenerationMixin))
