"""The engine on tiny random models: its answers, their options, and what it reuses."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numbakern
from numbakern import Engine
from numbakern.decoder import Decoder
from numbakern.engine.scheduler import FEW_TOKENS, MAX_SAVED
from synthetic.chat import TEMPLATE, saved_chat, user
from synthetic.gguf_files import original
from synthetic.models import tiny_model, tiny_tokenizer

KINDS = {
    "plain": ("llama", {}),
    "window": ("mistral", {"sliding_window": 6}),
    "delta net": ("qwen3_5_text", {"make": original}),
    "convolution": ("lfm2", {"make": original}),
    "shared keys": ("gemma4_text", {"make": original}),
    "indexer": ("qwen4_text", {"make": original}),
    "longrope": ("phi3", {"make": original, "original_max_position_embeddings": 102}),
}
USUAL_KINDS = [*KINDS][:3]
# As Qwen3's: only the answers since the user's last message keep their reasoning.
FORGETFUL = TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.reasoning_content if 'user' not in messages[loop.index:] | map(attribute='role') }} "
    "{{ m.content }}",
).replace("'w5'}", "'w5', 'tool': 'w7'}")
PROMPT = [*range(10, 30)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def saved(kind="plain"):
        model_type, changes = KINDS[kind]
        path = tmp_path_factory.mktemp(kind)
        sizes = {"max_position_embeddings": 4096, "vocab_size": 160}
        return saved_chat(path, model_type, FORGETFUL, **sizes, **changes)

    return saved


def words(start, count):
    return " ".join(f"w{10 + (start + 7 * i) % 150}" for i in range(count))


def assert_same(answer, expected):
    assert answer.tokens == expected.tokens
    own, theirs = ([each.logprob for each in a.logprobs] for a in (answer, expected))
    assert own == pytest.approx(theirs, abs=1e-3)


def test_it_answers_as_generate_does(folder):
    engine, (model, _) = Engine(folder()), numbakern.load(folder())
    assert isinstance(engine.model.runner, Decoder)
    model.generation_config.update(repetition_penalty=1.3)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, len(PROMPT) :].tolist()
    answer = engine.generate(torch.tensor(PROMPT), max_new_tokens=8, repetition_penalty=1.3)
    assert (answer.tokens, answer.finish_reason) == (expected, "length")
    assert answer == "".join(f" w{token}" for token in expected)


def test_the_tokenizers_own_end_token_ends_an_answer(folder):
    model, tokenizer = numbakern.load(folder())
    tokens = Engine(model, tokenizer=tokenizer).generate(PROMPT, max_new_tokens=3).tokens
    tokenizer.add_special_tokens({"eos_token": f"w{tokens[0]}"})
    answer = Engine(model, tokenizer=tokenizer).generate(PROMPT, max_new_tokens=3)
    assert (answer, answer.tokens, answer.finish_reason) == ("", tokens[:1], "stop")


def test_penalties_biases_and_logprobs_follow_openais_formula(folder):
    options = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": {10: 4.0, 11: 3.0}}
    answer = Engine(folder()).generate(PROMPT, max_new_tokens=30, logprobs=3, **options)
    with torch.no_grad():
        logits = numbakern.load(folder())[0](torch.tensor([PROMPT + answer.tokens])).logits[0]
    counts, bias = torch.zeros(160), torch.zeros(160)
    bias[10:12] = torch.tensor([4.0, 3.0])
    for row, (token, logprob, top) in zip(logits[len(PROMPT) - 1 :], answer.logprobs, strict=False):
        assert token == (row + bias - 0.4 * counts - 0.7 * (counts > 0)).argmax()
        assert logprob == pytest.approx(float(row.log_softmax(0)[token]), abs=1e-3)
        assert [each for each, _ in top] == row.topk(3).indices.tolist()
        counts[token] += 1
    assert counts.sum() == 30 and counts.max() > 2


def test_threads_and_batches_keep_their_own_seeds(folder):
    engine = Engine(folder(), max_sequences=3)

    def drawn(seed):
        return engine.generate(PROMPT[seed:], max_new_tokens=6, temperature=1.5, seed=seed)

    alone = [*map(drawn, range(6))]
    assert len({*alone}) == 6
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(drawn, range(6))] == alone


@pytest.mark.parametrize(
    "kind", [k if k in USUAL_KINDS else pytest.param(k, marks=pytest.mark.slow) for k in KINDS]
)
@settings(max_examples=6)
@given(st.data())
def test_reuse_changes_no_answer(folder, kind, data):
    engine, fresh = Engine(folder(kind), max_sequences=2), Engine(folder(kind), kept_bytes=0)
    assert isinstance(engine.model.runner, Decoder)
    history, options = [PROMPT * 5], {"max_new_tokens": 3, "logprobs": 0}
    for turn in range(5):
        prompts = []
        for _ in range(data.draw(st.integers(1, 3))):
            earlier = data.draw(st.sampled_from(history))
            cut = data.draw(st.just(len(earlier)) | st.integers(1, len(earlier)))
            prompts.append(earlier[:cut] + [40 + turn] * data.draw(st.sampled_from([0, 1, 90])))
        for prompt, answer in zip(prompts, engine.generate(prompts, **options), strict=True):
            assert_same(answer, expected := fresh.generate(prompt, **options))
            assert expected.cached_tokens == 0
            history.append(prompt + answer.tokens)


@pytest.mark.parametrize("kind", USUAL_KINDS)
def test_conversations_that_take_turns_compute_only_what_is_new(folder, kind):
    engine, fresh = Engine(folder(kind)), Engine(folder(kind), kept_bytes=0)
    system, options = {"role": "system", "content": words(0, 200)}, {"max_new_tokens": 4}
    chats, known = [[system], [system], [system]], [0, 200, 200]
    for turn in range(3):
        for number, messages in enumerate(chats):
            messages.append(user(words(10 * turn + number + 1, 100)))
            answer = engine.chat(messages, logprobs=0, **options)
            assert_same(answer, fresh.chat(messages, logprobs=0, **options))
            assert answer.cached_tokens >= known[number]
            known[number] = answer.prompt_tokens + 3  # with the answer
            messages.append(answer.message)


@pytest.mark.parametrize("kind", USUAL_KINDS)
def test_reasoning_that_is_dropped_after_many_tools_costs_only_the_last_turn(folder, kind):
    engine, messages = Engine(folder(kind)), [user(words(0, 200))]
    for step in range(2 * MAX_SAVED):
        answer = engine.chat(messages, max_new_tokens=2)
        assert answer.cached_tokens >= (answer.prompt_tokens - 100) * bool(step)
        thought = {"role": "assistant", "content": "w8", "reasoning_content": words(step, 40)}
        messages += [thought, {"role": "tool", "content": words(step, 40)}]
    assert engine.chat([*messages, user("w9")], max_new_tokens=1).cached_tokens >= 200
    assert all(len(entry.cache.saved) <= MAX_SAVED for entry in engine.scheduler.kept._entries)


@pytest.mark.parametrize("kind", USUAL_KINDS)
def test_prompts_that_come_together_compute_their_common_start_once(folder, kind):
    prompts = [PROMPT * 30 + [token] * 100 for token in (40, 41, 42)]
    answers = Engine(folder(kind), kept_bytes=0).generate(prompts, max_new_tokens=20)
    first, *others = sorted(answer.cached_tokens for answer in answers)
    assert first == 0 and min(others) >= 600 - FEW_TOKENS


def test_several_answers_to_one_prompt_are_kept_as_one(folder):
    one, many = Engine(folder()), Engine(folder())
    one.generate(PROMPT, max_new_tokens=4)
    many.generate([PROMPT] * 5, max_new_tokens=4, temperature=2)
    assert many.scheduler.kept.nbytes < 2 * one.scheduler.kept.nbytes


def test_kept_state_stays_within_its_budget(folder):
    (probe := Engine(folder())).generate(PROMPT, max_new_tokens=1)
    engine = Engine(folder(), kept_bytes=(budget := 2 * probe.scheduler.kept.nbytes))

    def cached(token, length=20):
        answer = engine.generate([token] * length, max_new_tokens=1)
        assert engine.scheduler.kept.nbytes <= budget
        return answer.cached_tokens

    assert [*map(cached, (10, 11, 10, 12, 10, 11))] == [0, 0, 19, 0, 19, 0]
    assert (cached(13, length=900), cached(13, length=900), cached(11)) == (0, 0, 19)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {}),
        ("mistral", {"sliding_window": 4}),
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_transformers_model_answers_and_is_never_reused_wrongly(model_type, changes):
    model = tiny_model(model_type, **changes)
    model.generation_config.update(eos_token_id=None)
    engine = Engine(model, tokenizer=tiny_tokenizer())
    first = PROMPT + engine.generate(PROMPT, max_new_tokens=4).tokens
    prompts = [[*first[:6], 30, 31], [*first, 30, 31]]
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0].numel()))
    answers = engine.generate(prompts, max_new_tokens=5)
    assert sum(fed) == sum(each.prompt_tokens - each.cached_tokens + 4 for each in answers)
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5)
        assert answer.tokens == expected[0, len(prompt) :].tolist()
    expected = {"gpt2": [6, len(first) - 1], "mistral": [0, len(first) - 1]}
    assert [answer.cached_tokens for answer in answers] == expected.get(model_type, [0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": []}, "no tokens"),
        ({"prompt": 7}, "prompt is a int"),
        ({"prompt": [160]}, "the prompt has token 160"),
        ({"prompt": [9] * 33}, "33 tokens, but the model has 32"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"temperature": -1}, "temperature is"),
        ({"temprature": 1}, "no option 'temprature'"),
        ({"seed": 2**64}, "seed is"),
        ({"stop": 7}, "stop must"),
        ({"stop": [""]}, "stop must"),
        ({"logit_bias": {160: 1}}, "logit_bias has token 160"),
        ({"logit_bias": {7: 1e300}}, "logit_bias must"),
        ({"logit_bias": [7]}, "logit_bias must"),
        ({"presence_penalty": float("nan")}, "presence_penalty is"),
        ({"logprobs": 21}, "logprobs is 21"),
    ],
)
def test_bad_input_is_named(folder, options, message):
    engine = Engine(folder(), context=32)
    with pytest.raises((TypeError, ValueError), match=message):
        engine.generate(**{"prompt": PROMPT} | options)
    assert not engine.scheduler.waiting
