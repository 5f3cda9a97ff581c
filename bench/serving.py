"""`numbakern serve` beside the engine in a process, and beside llama-server on the same file.

Set LLAMA_SERVER to a llama-server that was built for this CPU, and GGUF as for `bench/llama.py`.
The hybrid model is HYBRID_GGUF, or else four random layers of Qwen3.5-35B-A3B's widths.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from http.client import HTTPConnection, HTTPException
from pydoc_data.topics import topics

import torch

from bench import llama, real_sizes
from numbakern import Engine
from numbakern.speedtest.timing import OURS, Contender, Result, Skip, race

RATES, TURNS = "Serving Granite Q4_K_M, tokens/s", "Serving, the tenth turn's first token"
ENGINE, ALONE, PEER = f"{OURS}, the engine", f"{OURS}, its new tokens alone", "llama-server"
CLIENTS, NEW_TOKENS = 8, 64
LENGTH, ANSWER_TOKENS, ROUNDS = 4000, 32, 3  # of a conversation of ten turns
_TEXT = " ".join("\n".join(dict.fromkeys(topics.values())).split())


def _post(port, body, on_line):
    """OpenAI's client would take a share of the servers' cores."""
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        if (response := connection.getresponse()).status != 200:
            raise HTTPException(response.read())
        for line in response:
            on_line(line)


def _started(stack, command):
    """The port of a server on loopback, once that answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
    stack.callback(process.terminate)
    while process.poll() is None:
        with suppress(OSError, HTTPException):
            _post(port, {"messages": [_user("Hi")], "max_tokens": 1}, lambda _: None)
            return port
        time.sleep(0.2)
    log.seek(0)
    raise RuntimeError(f"{command[0]} ended: {log.read()[-2000:]}")


def _ours(stack, path):
    return _started(stack, [sys.executable, "-m", "numbakern", "serve", path])


def _theirs(stack, path, slots, room, repacks=True, flash=True):
    if not (program := os.environ.get("LLAMA_SERVER")):
        raise Skip("LLAMA_SERVER is not set")
    flags = ["-t", torch.get_num_threads(), "-np", slots, "-c", slots * room]
    flags += ["-fa", "on" if flash else "off", *["--no-repack"] * (not repacks)]
    return _started(stack, [program, "-m", path, *flags])


def _ask(port, messages, new_tokens, bias):
    """The text, and the seconds to its first piece. It must have all the tokens."""
    body = {"messages": messages, "max_tokens": new_tokens, "temperature": 0, "logit_bias": bias}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    start, lines = time.perf_counter(), []
    _post(port, body, lambda line: lines.append((line, time.perf_counter() - start)))
    chunks = [(json.loads(line[6:]), at) for line, at in lines if line.startswith(b"data: {")]
    if chunks[-1][0].get("usage", {}).get("completion_tokens") != new_tokens:
        raise RuntimeError(f"an answer has ended early, with {chunks[-1][0]}")
    deltas = [(choice["delta"], at) for chunk, at in chunks for choice in chunk["choices"]]
    first = next(at for d, at in deltas if d.get("content") or d.get("reasoning_content"))
    return "".join(delta.get("content") or "" for delta, _ in deltas), first


def _user(content):
    return {"role": "user", "content": content}


def _story(number):
    return [_user(f"Tell a long story about {number + 2} herons.")]


def _endless(engine):
    return dict.fromkeys(engine.model.defaults.ends, -100)


def _rates(path):
    bias = _endless(engine := Engine(path))

    def in_process(turn):
        options = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "logit_bias": bias}
        engine.chat(_story(0), **options)

    def asking(start, count):
        def run(turn):
            ask = partial(_ask, port, new_tokens=NEW_TOKENS if turn else 4, bias=bias)
            return [*pool.map(ask, map(_story, range(count)))]

        port = start()
        return Contender(run)

    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        servers = {OURS: cache(partial(_ours, stack, path))} | {
            name.replace("llama.cpp", PEER): cache(
                partial(_theirs, stack, path, CLIENTS, 512, *how)
            )
            for name, how in llama.SETTINGS.items()
        }
        for case, count in (("one client", 1), ("eight clients", CLIENTS)):
            entrants = {name: partial(asking, start, count) for name, start in servers.items()}
            yield from race(RATES, case, count * NEW_TOKENS, entrants, 10)
        # A few percent show only over many turns.
        pair = {OURS: partial(asking, servers[OURS], 1), ENGINE: lambda: Contender(in_process)}
        yield from race(RATES, "one client, beside the engine", NEW_TOKENS, pair, 30)


def _turns(case, path, is_random=False):
    """Each round is a new conversation, whose last message is then sent by itself."""
    tokenizer = (engine := Engine(path)).tokenizer
    # A random model's answer must be text, so that it can be sent back.
    bias = {tokenizer.encode("z", False)[0]: 100} if is_random else _endless(engine)
    words, size = tokenizer.encode(_TEXT, False), LENGTH // 10 - ANSWER_TOKENS
    texts = [tokenizer.decode(words[i * size : (i + 1) * size]) for i in range(10 * ROUNDS)]
    results = {name: Result(TURNS, case, LENGTH, name) for name in (OURS, ALONE, PEER)}
    times = {name: [] for name in results}
    with ExitStack() as stack:
        ports = {OURS: _ours(stack, path)}
        try:
            ports[PEER] = _theirs(stack, path, 1, 2 * LENGTH)
        except Skip as reason:
            results[PEER].note = f"skipped: {reason}"
        for start in range(0, len(texts), 10):
            for name, port in ports.items():
                messages = []
                for text in texts[start : start + 10]:
                    answer, seconds = _ask(port, [*messages, _user(text)], ANSWER_TOKENS, bias)
                    messages += [_user(text), {"role": "assistant", "content": answer}]
                times[name].append(seconds)
            times[ALONE].append(_ask(ports[OURS], [_user(text)], 1, bias)[1])
    for name, samples in times.items():
        if samples:
            results[name].seconds = median = statistics.median(samples)
            results[name].spread = (max(samples) - min(samples)) / median
    return results.values()


def beside_llama_server():
    torch.manual_seed(0)
    yield from _rates(path := llama.granite("Q4_K_M"))
    yield from _turns("plain", path)
    if given := os.environ.get("HYBRID_GGUF"):
        yield from _turns("hybrid", given)
    else:
        with real_sizes.file_of("Qwen3.5-35B-A3B") as path:
            yield from _turns("hybrid", path, is_random=True)
