"""Serve one model on OpenAI's chat and completions routes."""

import argparse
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument(
        "--port", type=_port, default=8000, metavar="N", help="default: 8000; 0 takes a free one"
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on --host {host} --port {port}: {error.strerror}; choose another"
        ) from None


def run(arguments: argparse.Namespace) -> None:
    from ..server import serve

    with _listen(arguments.host, arguments.port) as listener:  # first, since loading takes long
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        announce = partial(print, f"serving {arguments.model} at {url}", file=sys.stderr)
        with exit_on(signal.SIGTERM, 0):  # uvicorn repeats the signal once it has stopped
            serve(loading.engine(arguments), arguments.model, listener, announce)
