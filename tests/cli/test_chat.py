"""`chat`."""

import io
import signal
import sys
from itertools import count

import pytest

from numbakern.cli import loading, main
from numbakern.decoder import Decoder
from numbakern.engine.markup import THOUGHTS
from synthetic.chat import marked_engine, row, saved_chat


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


def test_a_turn_computes_only_what_is_new(chat, monkeypatch):
    step, lengths = Decoder.step, []
    monkeypatch.setattr(
        Decoder, "step", lambda self, feeds: lengths.append(len(feeds[0].ids)) or step(self, feeds)
    )
    chat("w10 w11 w12\nw13")
    assert lengths == [6, 1, 1, 1, 1, 6, 1, 1, 1, 1]


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_an_answer_and_not_the_chat(chat, continuation, monkeypatch, presses):
    step, left, steps = Decoder.step, [signal.SIGINT] * presses, count(1)

    def interrupted(self, feeds):
        logits = step(self, feeds)
        for number in left * (next(steps) == 3):
            signal.raise_signal(number)
        return logits

    monkeypatch.setattr(Decoder, "step", interrupted)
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


def test_reasoning_is_shown_apart_and_can_be_turned_off(chat, monkeypatch):
    opens = "<think>{{ '</think>' if enable_thinking == false }}"
    engine = marked_engine(row(THOUGHTS, "</think>"), opens=opens)
    monkeypatch.setattr(loading, "engine", lambda _: engine)
    engine.parrot.say("One two</think> three")
    assert chat("Hi", "--max-new-tokens=20") == (["three"], "One two\n")
    engine.parrot.say("One")
    assert chat("Hi", "--reasoning-effort=none") == (["One"], "")
