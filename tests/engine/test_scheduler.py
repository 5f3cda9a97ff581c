"""Which tokens go into which step, and what one sequence's end does to the others."""

import pytest

from numbakern.engine.scheduler import SHARED_CHUNK_ROWS
from synthetic.chat import parrot_engine

TEXT = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture
def engine():
    """Its `steps` has the number of tokens of each feed."""
    engine = parrot_engine(max_sequences=3)
    engine.steps = []
    engine.parrot.say(TEXT)
    engine.parrot.before_step = lambda feeds: engine.steps.append([len(f.ids) for f in feeds])
    return engine


def test_a_long_prompt_stalls_no_answer(engine):
    early = engine.generate("1", stream=True)
    assert next(early) == "a"
    long = engine.generate("2" * 5000, stream=True)
    assert "".join(early) == TEXT[1:]
    assert [sorted(step) for step in engine.steps[1:]] == [[1, SHARED_CHUNK_ROWS]] * len(TEXT)
    assert long.result() == TEXT


def test_neither_a_short_prompt_nor_a_long_one_starves(engine):
    long = engine.generate("2" * 5000, stream=True, max_new_tokens=1)
    assert engine.generate("1", max_new_tokens=1) == "a"
    assert len(engine.steps) <= 2
    for number in range(12):
        engine.generate(chr(65 + number) * 600, max_new_tokens=1)
    assert long.has_ended


def test_a_closed_stream_gives_up_its_place_at_the_next_step(engine):
    streams = engine.generate([*"12345"], stream=True)
    next(streams[0])
    assert engine.steps == [[1, 1, 1]]
    streams[1].close()
    streams[3].close()
    del streams[2]
    next(streams[0])
    assert engine.steps[1:] == [[1, 1]]
    assert [(s.result(), s.result().finish_reason) for s in streams] == [
        (TEXT, "stop"),
        ("a", "cancelled"),
        ("", "cancelled"),
        (TEXT, "stop"),
    ]


def test_a_sequence_that_fails_ends_no_other(engine):
    (bad,) = engine.tokenizer.encode("!")

    def fail(feeds):
        if any(bad in feed.ids for feed in feeds):
            raise MemoryError

    engine.parrot.before_step = fail
    good, failing = engine.generate(["1", "!"], stream=True)
    every = dict.fromkeys(range(engine.parrot.vocabulary), -float("inf"))
    unchoosable = engine.generate("2", logit_bias=every, stream=True)
    assert good.result() == TEXT
    with pytest.raises(MemoryError):
        failing.result()
    with pytest.raises(ValueError, match="all -inf"):
        unchoosable.result()


def test_a_cache_that_cannot_be_made_ends_only_its_own_answer(engine, monkeypatch):
    good = engine.generate("1", stream=True)
    next(good)
    monkeypatch.setattr(engine.parrot, "new_cache", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.generate("2")
    assert good.result() == TEXT


def test_answers_go_on_after_ctrl_c_within_a_step(engine, monkeypatch):
    stream, step = engine.generate("1", stream=True), engine.parrot.step

    def interrupted(feeds):
        step(feeds)
        raise KeyboardInterrupt

    next(stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.parrot, "step", interrupted)
        engine.generate("2")
    assert stream.result() == TEXT
    assert not engine.scheduler.running
