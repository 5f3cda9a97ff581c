"""Stream a model's answer to a prompt, or answer several at once; then report speed and memory."""

import argparse
import sys
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..decoder.sampling import Sampling, sample
from ..runtime.machine import process_bytes
from . import compiling, loading, models, prompts, sampling
from .prompts import Prompt
from .streaming import Streamer, answer_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    prompts.add_arguments(parser)
    parser.add_argument(
        "--max-new-tokens", type=models.positive, default=128, metavar="N", help="default: 128"
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    sampling.add_arguments(parser)
    parser.set_defaults(usage_error=parser.error)


def _encode(prompt: Prompt, is_raw: bool, tokenizer: Any, config: Any) -> list[int]:
    if tokenizer.chat_template and not is_raw:
        chat = [{"role": "user", "content": prompt.text}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        tokens = tokenizer(prompt.text)["input_ids"]
    loading.check_tokens(prompt.source, tokens, config)
    return tokens


def _room(config: Any, source: str, prompt: int, wanted: int) -> int:
    """How many of the wanted tokens can follow the prompt. The last one takes no position."""
    positions = loading.positions(config)
    if positions is None or prompt + wanted - 1 <= positions:
        return wanted
    excess = f"{source} has {prompt} tokens, but the model has {positions} positions"
    if getattr(config, "rope_parameters", None):  # these are computed, so they never run out
        if prompt > positions:
            print(f"numbakern: {excess}, so its answer may be poor", file=sys.stderr)
        return wanted
    if prompt > positions:
        raise ValueError(f"{excess}; shorten it")
    return positions - prompt + 1


def _until_end(model: Any, tokens: list[int]) -> list[int]:
    """A row of a batch, without the padding that follows its end token."""
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), None)]


def _report(model: Any, prompt: int, answers: list[list[int]], times: list[float]) -> str:
    parts = [f"{prompt} prompt tokens in {times[1] - times[0]:.2f} s"]
    if len(times) > 2:
        new = sum(map(len, answers))
        rate = (new - len(answers)) / (times[-1] - times[1])
        parts.append(f"{new} new tokens at {rate:.1f} tokens/s")
    parts.append(f"weights {models.weight_bytes(model) / 1e9:.2f} GB")
    if peak := process_bytes("VmHWM"):
        parts.append(f"peak memory {peak / 1e9:.2f} GB, mapped files included")
    return "; ".join(parts)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompts:
        arguments.usage_error("give --prompt or --prompt-file")
    given = prompts.read(arguments.prompts)
    config, tokenizer = loading.config(arguments), loading.tokenizer(arguments)
    rows = [torch.tensor(_encode(prompt, arguments.raw, tokenizer, config)) for prompt in given]
    room = min(
        _room(config, prompt.source, len(row), arguments.max_new_tokens)
        for prompt, row in zip(given, rows, strict=True)
    )
    tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    mask, tokens = (tokens >= 0).long(), tokens.clamp(min=0)
    model = loading.model(arguments)

    with compiling.shown() as stop_showing:
        with torch.inference_mode():  # so that the times leave out compiling
            sample(model(rows[0][None, :1]).logits[0, -1], Sampling())
        streamer = Streamer(tokenizer if len(rows) == 1 else None, stop_showing)
        options = sampling.start(arguments) | {"max_new_tokens": room, "streamer": streamer}
        output = sampling.generate(
            model, tokens, attention_mask=mask, return_dict_in_generate=False, **options
        )
    answers = [_until_end(model, row) for row in output[:, tokens.shape[1] :].tolist()]
    if len(answers) > 1:
        for number, answer in enumerate(answers, 1):
            print(f"--- answer {number} ---\n{answer_in(answer, tokenizer)}")
    if max(map(len, answers)) == room < arguments.max_new_tokens:
        raise ValueError(
            f"the answer stops at the model's last position, after {room} tokens; "
            "shorten --prompt, or lower --max-new-tokens"
        )
    print(_report(model, sum(map(len, rows)), answers, streamer.times), file=sys.stderr)
