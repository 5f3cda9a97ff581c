"""`serve`, through the `openai` client, with one server on loopback that runs an adapter."""

import http.client
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from numbakern.cli import main
from tests.support import start_python
from tests.tiny_chat import saved_chat
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.slow

openai = pytest.importorskip("openai")
peft = pytest.importorskip("peft")
serving = pytest.importorskip("numbakern.integrations.serving", exc_type=ImportError)
HELLO = [{"role": "user", "content": "w10 w11"}]
CUT_CALL = {"name": "f", "arguments": "{"}
POSITIONS = 1024


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_chat(tmp_path_factory.mktemp("model"), max_position_embeddings=POSITIONS)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("adapter"))
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny_model("llama"), config).save_pretrained(folder)
    return folder


@contextmanager
def running(*arguments):
    """A server's process, and its address."""
    process = start_python("-m", "numbakern", "serve", *arguments, "--port", 0)
    try:
        lines = []
        while not (line := process.stderr.readline()).startswith("serving"):
            assert line, "".join(lines)
            lines.append(line)
        yield process, line.split()[-1]
    finally:
        process.kill()


def connected(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def client(model, adapter):
    with running(model, "--adapter", adapter) as (process, url):
        yield connected(url)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == 130


@pytest.fixture
def chat(client, model):
    def ask(**options):
        usual = {"model": model, "messages": HELLO, "max_tokens": 6}
        return client.chat.completions.create(**usual | options)

    return ask


def text(answer):
    return answer.choices[0].message.content


def status(client, path, body=b"{}", length=None):
    url = client.base_url
    headers = {"Content-Type": "application/json", "Content-Length": length or len(body)}
    with closing(http.client.HTTPConnection(url.host, url.port, timeout=60)) as connection:
        connection.request("POST", path, body, headers)
        return connection.getresponse().status


def test_both_routes_answer_as_generate_does(client, chat, model, adapter, capsys):
    def generated(*more):
        assert main(["generate", model, "--prompt", "w10 w11", "--max-new-tokens", "6", *more]) == 0
        return capsys.readouterr().out.strip()

    expected = generated("--adapter", adapter)
    assert text(chat()) == expected != generated()
    assert "".join(part.choices[0].delta.content or "" for part in chat(stream=True)) == expected
    options = {"model": model, "prompt": "w4 w10 w11 w6 w5", "max_tokens": 6}
    assert client.completions.create(**options).choices[0].text == expected
    parts = client.completions.create(**options, stream=True)
    assert "".join(part.choices[0].text for part in parts) == expected
    assert text(chat(logit_bias={"77": 100}, n=1, temperature=0)) == " ".join(["w77"] * 6)


def test_concurrent_requests_keep_their_own_seeds(chat):
    def drawn(seed):
        return text(chat(temperature=1.5, seed=seed))

    alone = list(map(drawn, range(6)))
    assert len(set(alone)) == 6
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(drawn, range(6))) == alone


def test_it_serves_one_model_on_loopback(client, chat, model, tmp_path):
    assert client.base_url.host == "127.0.0.1"
    assert [each.id for each in client.models.list()] == [model]
    with pytest.raises(openai.BadRequestError, match="pinned"):
        chat(model=saved_chat(tmp_path))
    assert {status(client, path) for path in ("/load_model", "/reset", "/v1/responses")} == {404}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": "w9"},
        {"messages": [{"content": "w9"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"messages": [{"role": "user", "contents": "w9"}]},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": CUT_CALL}]}]},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"logit_bias": {"7": 1, "160": 1}},
        {"logit_bias": {"7": 1e308}},
        {"max_tokens": 0},
        {"temperature": -1},
        {"top_p": "high"},
        {"seed": 2**70},
        {"stop": [""]},
        {"n": 2},
        {"generation_config": '{"num_beams": 1000}'},
        {"chat_template_kwargs": {"tokenize": False}},
    ],
)
def test_a_bad_field_is_named(chat, fields, stream):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        chat(extra_body=fields, stream=stream)


def test_a_tool_call_needs_no_content(chat):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, *HELLO]
    assert chat(messages=messages).usage.completion_tokens == 6


def test_it_survives_malformed_bodies(client, chat):
    for body in (b"{", b"[]", b"{}", b"\xff", b'{"prompt": ""}', rb'{"prompt": "\ud800"}'):
        assert status(client, "/v1/completions", body) in (400, 422)
    assert status(client, "/v1/completions", length=1 << 30) == 413
    assert chat().usage.completion_tokens == 6


def test_the_context_bounds_prompts_and_answers(chat):
    with pytest.raises(openai.BadRequestError, match=f"at most {POSITIONS} with the answer"):
        chat(messages=[{"role": "user", "content": "w9 " * POSITIONS}])
    options = {"messages": [{"role": "user", "content": "w9 " * (POSITIONS - 5)}]}
    answer = chat(**options, max_tokens=10**9)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (POSITIONS, "length")
    assert list(chat(**options, stream=True))[-1].choices[0].finish_reason == "length"


def test_it_survives_abandoned_requests(chat):
    expected = text(chat())
    with chat(max_tokens=1000, stream=True) as parts:
        next(part for part in parts if part.choices[0].delta.content)
    with pytest.raises(openai.APITimeoutError):
        chat(max_tokens=1000, timeout=0.05)
    assert text(chat()) == expected


def test_sigterm_ends_it_cleanly(model):
    with running(model) as (process, url):
        assert connected(url).models.list().data
        process.terminate()
        # This also waits for the model's process, which holds the same pipes.
        assert process.communicate(timeout=60)[1] == ""
        assert process.returncode == 0


def test_a_port_in_use_is_named(model, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", model, "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on --host 127.0.0.1 --port" in capsys.readouterr().err


def test_the_private_methods_that_we_extend_exist():
    for handler in (serving._compat.ChatCompletionHandler, serving._compat.CompletionHandler):
        assert {"_streaming", "_non_streaming"} <= vars(handler).keys()
        assert hasattr(handler, "_check_prompt_length")
