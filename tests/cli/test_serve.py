"""`serve` as a process, on loopback. What it answers is tested in tests/server."""

import json
import signal
import socket
import sys
from contextlib import closing, contextmanager

import openai
import pytest
from peft import LoraConfig, get_peft_model

from numbakern import Engine
from numbakern.cli import main
from numbakern.server import Settings, serve
from synthetic.chat import saved_chat, user
from synthetic.gguf_files import tiny_gguf
from synthetic.models import tiny_model
from tests.server.support import connected, opened
from tests.support import start_python

# The command, in a process where importing transformers fails.
COMMAND = """
import sys
sys.modules["transformers"] = None
from numbakern.cli import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_chat(tmp_path_factory.mktemp("model"), max_position_embeddings=1 << 20)


@contextmanager
def running(*arguments, **environment):
    """A server's process, and its address."""
    process = start_python("-c", COMMAND, "serve", *arguments, "--port", 0, **environment)
    try:
        lines = []
        while not (line := process.stderr.readline()).startswith("serving"):
            assert line, "".join(lines)
            lines.append(line)
        yield process, line.split()[-1]
    finally:
        process.kill()


@pytest.mark.slow
def test_it_answers_as_generate_does_without_transformers(model, tmp_path, capsys):
    def generated(*more):
        assert main(["generate", model, "--prompt", "w10 w11", "--max-new-tokens", "6", *more]) == 0
        return capsys.readouterr().out.strip()

    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    get_peft_model(tiny_model("llama"), config).save_pretrained(tmp_path)
    expected = generated("--adapter", str(tmp_path))
    with running(model, "--adapter", tmp_path, "--context", 11) as (process, url):
        client = connected(url)
        assert client.base_url.host == "127.0.0.1"
        answer = client.chat.completions.create(model=model, messages=[user("w10 w11")])
        assert answer.choices[0].message.content.strip() == expected != generated()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == 130


@pytest.mark.slow
def test_sigterm_ends_it_even_within_an_endless_answer(model):
    with running(model, "--name", "heron", NUMBAKERN_API_KEY="secret") as (process, url):
        with pytest.raises(openai.AuthenticationError):
            connected(url).models.list()
        assert [each.id for each in connected(url, "secret").models.list()] == ["heron"]
        body, key = {"prompt": "w9", "stream": True}, {"authorization": "Bearer secret"}
        with closing(opened(connected(url), "/v1/completions", body, **key)) as connection:
            response = connection.getresponse()
            assert response.readline().startswith(b"data: ")
            process.terminate()
            assert "Traceback" not in process.communicate(timeout=60)[1]
            response.close()
        assert process.returncode == 0


def test_a_port_in_use_is_named(model, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", model, "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on --host 127.0.0.1 --port" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--api-key=", "--kept-gb=nan", "--max-queue=-1", "--context=0"])
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "model", flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


def test_a_gguf_files_tokenizer_is_built_first_and_serves_grammars(tmp_path):
    engine = Engine(tiny_gguf(tmp_path / "a.gguf", "qwen2_moe", "Q8_0"))
    format = {"type": "json_schema", "json_schema": {"schema": {"const": "é字"}}}
    assert json.loads(engine.chat([user()], response_format=format, max_new_tokens=99)) == "é字"
    assert "whole" not in vars(engine.tokenizer.backend)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(SystemExit):
        serve(engine, Settings("heron"), listener, on_ready=sys.exit)
    assert "whole" in vars(engine.tokenizer.backend)
    tokens = engine.prompt([user("<|im_end|>")]).tokens
    assert sum(engine.tokenizer.specials.get(token) == "<|im_end|>" for token in tokens) == 1
