"""A server on loopback in a thread, and the `openai` client for it."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import openai

from numbakern.server.app import Server, Settings

MODEL = "heron"


def connected(url, key="-"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct, timeout=60)


@contextmanager
def served(engine, **settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(engine, Settings(MODEL, **settings), listener)
        (thread := threading.Thread(target=server.answer, daemon=True)).start()
        try:
            with connected(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def opened(client, path, body=None, method=None, **headers):
    """A connection on which the request has been sent."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    headers = {name.replace("_", "-").title(): value for name, value in headers.items()}
    data = json.dumps(body) if isinstance(body, dict) else body
    usual = {"Content-Type": "application/json"}
    connection.request(method or ("GET" if body is None else "POST"), path, data, usual | headers)
    return connection


def fetched(*arguments, **options):
    """The response, with its `text`."""
    with closing(opened(*arguments, **options)) as connection:
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
