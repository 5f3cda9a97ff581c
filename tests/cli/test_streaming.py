import sys

import pytest

from numbakern.cli.streaming import show
from numbakern.engine.markup import THOUGHTS
from synthetic.chat import marked_engine, row, user


@pytest.mark.parametrize("is_terminal", [False, True])
def test_reasoning_is_set_apart_from_the_answer(capsys, monkeypatch, is_terminal):
    engine = marked_engine(harmony := row(THOUGHTS, "<|channel|>"))
    engine.parrot.say(f"{harmony.opening}One{harmony.closing}{harmony.answer} two three")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert show(engine.chat([user()], stream=True)) == " two three"
    out, errors = capsys.readouterr()
    assert out == "two three\n"
    assert errors.endswith("\033[2mOne\033[0m\n") if is_terminal else errors == "One\n"
