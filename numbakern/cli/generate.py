"""Stream a model's answer to a prompt in int8, then report speed and memory."""

import argparse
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


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt:
        raise ValueError("--prompt is empty; give the model some text")
    model = models.load(arguments, arguments.dtype)
    if (tokenizer := models.tokenizer(arguments.model)) is None:
        raise FileNotFoundError(f"{arguments.model} has no tokenizer; save one into that folder")
    if tokenizer.chat_template and not arguments.raw:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)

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
        model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, streamer=streamer)

    report = [f"{inputs['input_ids'].numel()} prompt tokens in {times[1] - times[0]:.2f} s"]
    if len(times) > 2:
        rate = (len(times) - 2) / (times[-1] - times[1])
        report.append(f"{len(times) - 1} new tokens at {rate:.1f} tokens/s")
    report.append(f"weights {models.weight_bytes(model) / 1e9:.2f} GB")
    if peak := process_bytes("VmHWM"):
        report.append(f"peak memory {peak / 1e9:.2f} GB, mapped files included")
    print("; ".join(report), file=sys.stderr)
