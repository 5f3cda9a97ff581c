"""Serve one model on OpenAI's routes for chat, completions and responses."""

import argparse
import ipaddress
import math
import os
import signal
import socket
import sys
from functools import partial

from . import loading
from .signals import exit_on


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 65535")
    return int(text)


def _count(text: str) -> int:
    return 0 if text == "0" else loading.positive(text)


def _gigabytes(text: str) -> int:
    try:
        if 0 <= (count := float(text) * 1e9) < math.inf:
            return int(count)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")


def _key(text: str) -> str:
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise argparse.ArgumentTypeError("it is empty, or has more than a header can carry")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument(
        "--port", type=_port, default=8000, metavar="N", help="default: 8000; 0 takes a free one"
    )
    parser.add_argument("--name", help="by which requests ask for the model; default: MODEL")
    parser.add_argument(
        "--api-key",
        type=_key,
        default=os.environ.get("NUMBAKERN_API_KEY"),
        metavar="KEY",
        help="that requests must bring; default: $NUMBAKERN_API_KEY, or none",
    )
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        type=lambda text: text.rstrip("/"),
        metavar="URL",
        help="let web pages from there use it, as http://localhost:3000; may repeat",
    )
    for flag, kind, default, text in (
        ("--context", loading.positive, None, "tokens of a prompt and its answer; the model's"),
        ("--max-sequences", loading.positive, 16, "answers that are computed at once; 16"),
        ("--max-queue", _count, 256, "answers that may wait, before status 429; 256"),
        ("--kept-gb", _gigabytes, None, "memory for earlier requests' state; an eighth of all"),
    ):
        text = text.replace("; ", "; default: ")
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=text)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on --host {host} --port {port}: {error.strerror}; choose another"
        ) from None


def run(arguments: argparse.Namespace) -> None:
    from ..server import Settings, serve

    name = arguments.name or arguments.model
    settings = Settings(name, arguments.api_key, arguments.allow_origin, arguments.max_queue)
    with _listen(arguments.host, arguments.port) as listener:  # first, since loading takes long
        host, port = listener.getsockname()[:2]
        if not (ipaddress.ip_address(host).is_loopback or arguments.api_key):
            print(
                f"numbakern: with no --api-key, anyone who reaches {host} may use it",
                file=sys.stderr,
            )
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        announce = partial(print, f"serving {name} at {url}", file=sys.stderr)
        with exit_on(signal.SIGTERM, 0):  # uvicorn repeats the signal once it has stopped
            engine = loading.engine(
                arguments,
                context=arguments.context,
                max_sequences=arguments.max_sequences,
                kept_bytes=arguments.kept_gb,
            )
            serve(engine, settings, listener, announce)
