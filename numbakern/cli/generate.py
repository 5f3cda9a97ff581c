"""Stream a model's answer to a prompt in int8, then report speed and memory."""

import argparse
import math
import sys
import time
from typing import Any

import torch

from ..runtime.machine import process_bytes
from . import models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument(
        "--max-new-tokens", type=models.positive, default=128, metavar="N", help="default: 128"
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="of everything around the int8 layers; default: the checkpoint's",
    )


def _encode(arguments: argparse.Namespace, tokenizer: Any, config: Any) -> Any:
    if tokenizer.chat_template and not arguments.raw:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)
    if not inputs["input_ids"].numel():
        raise ValueError("--prompt has no tokens for this tokenizer; give the model some text")
    if (token := int(inputs["input_ids"].max())) >= getattr(config, "vocab_size", math.inf):
        raise ValueError(
            f"--prompt has token {token}, but the model knows {config.vocab_size}; "
            "save the model's own tokenizer with it"
        )
    return inputs


def _room(config: Any, prompt: int, wanted: int) -> int:
    """How many of the wanted tokens can follow the prompt. The last one takes no position."""
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    positions = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    if positions <= 0 or prompt + wanted - 1 <= positions:
        return wanted
    excess = f"--prompt has {prompt} tokens, but the model has {positions} positions"
    if getattr(config, "rope_parameters", None):  # these are computed, so they never run out
        if prompt > positions:
            print(f"numbakern: {excess}, so its answer may be poor", file=sys.stderr)
        return wanted
    if prompt > positions:
        raise ValueError(f"{excess}; shorten it")
    return positions - prompt + 1


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip():
        raise ValueError("--prompt is empty or blank; give the model some text")
    config = models.config(arguments)
    if (tokenizer := models.tokenizer(arguments)) is None:
        raise FileNotFoundError(f"{arguments.model} has no tokenizer; save one into that folder")
    text_config = config.get_text_config(decoder=True)
    inputs = _encode(arguments, tokenizer, text_config)
    room = _room(text_config, inputs["input_ids"].numel(), arguments.max_new_tokens)
    model = models.load(arguments, arguments.dtype)

    from transformers import TextStreamer

    times: list[float] = []  # of the prompt going in, and then of each token coming out

    class TimedStreamer(TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

    streamer = TimedStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    with torch.inference_mode():
        model(inputs["input_ids"][:, :1])  # so that the times leave out compiling
        model.generate(**inputs, max_new_tokens=room, streamer=streamer)
    if len(times) - 1 == room < arguments.max_new_tokens:
        raise ValueError(
            f"the answer stops at the model's last position, after {room} tokens; "
            "shorten --prompt, or lower --max-new-tokens"
        )

    report = [f"{inputs['input_ids'].numel()} prompt tokens in {times[1] - times[0]:.2f} s"]
    if len(times) > 2:
        rate = (len(times) - 2) / (times[-1] - times[1])
        report.append(f"{len(times) - 1} new tokens at {rate:.1f} tokens/s")
    report.append(f"weights {models.weight_bytes(model) / 1e9:.2f} GB")
    if peak := process_bytes("VmHWM"):
        report.append(f"peak memory {peak / 1e9:.2f} GB, mapped files included")
    print("; ".join(report), file=sys.stderr)
