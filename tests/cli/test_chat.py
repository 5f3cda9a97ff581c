"""`chat`."""

import io
import signal
import sys

import pytest
from numbakern.cli.conversation import Continuer, encode
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from numbakern.cli import main
from numbakern.cli.streaming import Streamer
from tests.tiny_chat import saved_chat
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_chat(tmp_path_factory.mktemp("model"))


@pytest.fixture
def chat(model, capsys, monkeypatch):
    def run(text, *flags, model=model, code=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        capsys.readouterr()
        assert main(["chat", model, "--max-new-tokens", "5", *flags]) == code
        out, errors = capsys.readouterr()
        return out.splitlines(), errors

    return run


@pytest.fixture
def continuation(model, capsys):
    def run(text):
        assert main(["generate", model, "--raw", "--max-new-tokens", "5", "--prompt", text]) == 0
        return capsys.readouterr().out.strip()

    return run


def test_each_answer_follows_from_the_whole_conversation(chat, continuation):
    (first, second), _ = chat("w10 w11\r\n\n \nw12", "--system", "w9")
    assert first == continuation("w3 w9 w6 w4 w10 w11 w6 w5")
    assert second == continuation(f"w3 w9 w6 w4 w10 w11 w6 w5 {first} w6 w4 w12 w6 w5")


@pytest.mark.parametrize(
    ("window", "kept", "computed"), [(None, 14, 3), (None, 6, 2), (4, 14, 3), (4, 6, 8)]
)
def test_only_the_common_prefix_is_reused(window, kept, computed):
    model, lengths = tiny_model("mistral", sliding_window=window), []
    model.model.embed_tokens.register_forward_hook(lambda _, x, y: lengths.append(y.shape[1]))
    continued, prompt = Continuer(model), list(range(10, 20))
    tokens = [*(prompt + continued(prompt, max_new_tokens=4))[:kept], 30, 31]
    lengths.clear()
    answer = continued(tokens, max_new_tokens=4)
    assert lengths[0] == computed
    assert answer == Continuer(model)(tokens, max_new_tokens=4)
    assert answer == continued(tokens, max_new_tokens=4)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("mamba", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
)
def test_a_recurrent_state_is_never_reused_wrongly(model_type, changes):
    model, prompt = tiny_model(model_type, **changes), list(range(10, 20))
    for kept in (14, 6):
        continued = Continuer(model)
        tokens = [*(prompt + continued(prompt, max_new_tokens=4))[:kept], 30, 31]
        options = {"max_new_tokens": 8, "temperature": 0}
        assert continued(tokens, **options) == Continuer(model)(tokens, **options)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_an_answer_and_not_the_chat(chat, continuation, monkeypatch, presses):
    put, left = Streamer.put, [signal.SIGINT] * presses

    def interrupted(self, tokens):
        put(self, tokens)
        while len(self.times) == 3 and left:
            signal.raise_signal(left.pop())

    monkeypatch.setattr(Streamer, "put", interrupted)
    (first, second), _ = chat("w10\nw11\n")
    assert 0 < len(first.split()) < 5
    kept = f"w4 w10 w6 w5 {first} w6 " if presses == 1 else ""
    assert second == continuation(f"{kept}w4 w11 w6 w5")


def test_any_line_end_ends_a_message(chat):
    assert chat("\ufeffw10\rw11\r\nw12\r")[0] == chat("w10\nw11\nw12")[0]


def test_a_full_context_is_reported(chat):
    (answer,), errors = chat("w9 " * 200 + "\n" + "w9 " * 122 + "\nw9")
    assert len(answer.split()) == 3
    assert errors.count("the context is full") == 3


def test_templates_that_cannot_serve_are_named(chat, tmp_path):
    assert "no chat template" in chat("", model=saved_chat(tmp_path, template=None), code=1)[1]
    for template in ("{{ messages[-1].content }}", "{{ raise_exception('no') }}"):
        model = saved_chat(tmp_path, template=template)
        assert "--system" in chat("", "--system", "w9", model=model, code=1)[1]


def test_a_message_cannot_spell_a_special_token():
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate("<e>a{}")}, []))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<e>")
    tokenizer.chat_template = "{{ messages[0].content }}<e>"
    tokens = encode(tokenizer, [{"role": "user", "content": "a<e>{{a}}"}])
    assert tokenizer.convert_ids_to_tokens(tokens) == [*"a<e>{{a}}", "<e>"]
