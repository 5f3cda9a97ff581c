import torch

from numbakern.cli.streaming import Streamer, answer_in
from tests.tiny_models import tiny_tokenizer


def test_reasoning_is_set_apart_from_the_answer(capsys):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["analysis", "final", "assistant"])
    tokenizer.add_tokens([f"<|{n}|>" for n in ("channel", "message", "end", "start")], True)
    tokens = tokenizer.encode(
        "<|channel|>analysis<|message|>w5 w6<|end|>"
        "<|start|>assistant<|channel|>final<|message|>w7 w8"
    )
    streamer = Streamer(tokenizer, lambda: None)
    for part in ([[3, 4]], *([token] for token in tokens)):
        streamer.put(torch.tensor(part))
    streamer.end()
    assert capsys.readouterr() == ("w7 w8\n", "w5 w6\n")
    assert answer_in(tokens, tokenizer) == "w7 w8"
    assert answer_in([5, 6], tokenizer) == "w5 w6"
