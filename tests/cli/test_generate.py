"""`generate`: its prompts, sampling flags and adapter."""

import io
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

import numbakern
from numbakern.cli import compiling, main, prompts
from numbakern.codegen import Native, cache
from synthetic.chat import saved_chat
from synthetic.gguf_files import tiny_gguf
from synthetic.models import tiny_model
from tests.support import finish, start_python


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_chat(tmp_path_factory.mktemp("model"))


@pytest.fixture
def answer(model, capsys):
    def run(*flags, model=model, code=0):
        capsys.readouterr()
        assert main(["generate", model, "--max-new-tokens", "8", *map(str, flags)]) == code
        return capsys.readouterr()[code].strip()

    return run


def test_a_batch_gives_each_prompt_its_own_answer(answer, tmp_path, monkeypatch):
    texts, flags = ["w9", "w10 w11 w12 w13", "w20 w21"], ("--repetition-penalty", 1.5)
    end = int(answer("--prompt", "w9", *flags).split()[2][1:])
    model = saved_chat(tmp_path, generation={"eos_token_id": end})
    alone = [answer("--prompt", text, *flags, model=model) for text in texts]
    assert len(alone[0].split()) == 2 < len(alone[1].split())
    (file := tmp_path / "prompt.txt").write_text(texts[1])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(texts[2].encode())))
    batch = answer("--prompt", "w9", "--prompt-file", file, "--prompt", "-", *flags, model=model)
    assert batch.splitlines()[1::2] == alone


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    (file := tmp_path / "prompt.txt").write_text("é 字\n\nb\n", encoding, newline=newline)
    assert prompts.read([file])[0].text == "é 字\n\nb"


def test_an_answer_that_the_output_cannot_encode_is_escaped(tmp_path, monkeypatch):
    model = saved_chat(tmp_path, generation={"sequence_bias": [[[77], 100.0]]})
    file = tmp_path / "tokenizer.json"
    file.write_bytes(file.read_bytes().replace(b'"w77"', '"字"'.encode()))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert main(["generate", model, "--prompt", "w9", "--max-new-tokens", "2"]) == 0
    assert written.getvalue().split() == [rb"\u5b57"] * 2


def test_bad_input_is_named(answer, tmp_path):
    file = tmp_path / "prompt.txt"
    assert "cannot read --prompt-file" in answer("--prompt-file", file, code=1)
    others = [("café".encode(name), "UTF-8") for name in ("latin-1", "utf-16")]
    others.append(("w9".encode("utf-16-le"), "UTF-8"))
    for data, message in (*others, (b"\n", "blank"), (b"a" * (5 << 20), "4 MiB")):
        file.write_bytes(data)
        assert message in answer("--prompt-file", file, code=1)
    assert "only once" in answer("--prompt", "-", "--prompt", "-", code=1)
    assert "number 2 is not Unicode" in answer("--prompt", "w9", "--prompt", "\udce9", code=1)
    assert "adapter_config.json" in answer("--prompt", "w9", "--adapter", tmp_path, code=1)
    for flag in ("--temperature=nan", "--top-k=-1", "--top-p=2", "--min-p=x", "--seed=-1"):
        with pytest.raises(SystemExit, match="2"):
            answer("--prompt", "w9", flag)


def test_flags_override_the_generation_config(answer, tmp_path):
    warm = saved_chat(tmp_path, generation={"do_sample": True, "temperature": 2.0})
    greedy, drawn = answer("--prompt", "w9"), answer("--prompt", "w9", "--seed", 1, model=warm)
    assert greedy != drawn != answer("--prompt", "w9", "--seed", 2, model=warm)
    assert answer("--prompt", "w9", "--seed", 1, "--temperature", 2) == drawn
    for flag in ("--temperature=0", "--top-k=1", "--top-p=0", "--min-p=1"):
        assert answer("--prompt", "w9", flag, model=warm) == greedy


@pytest.mark.parametrize(
    "settings",
    [{"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 1}, {"suppress_tokens": [*range(80)]}],
)
def test_other_settings_of_a_model_act_as_in_transformers(answer, tmp_path, settings):
    model, _ = numbakern.load(folder := saved_chat(tmp_path, generation=settings))
    expected = model.generate(torch.tensor([[9, 10]]), max_new_tokens=8)[0, 2:]
    assert answer("--raw", "--prompt", "w9 w10", model=folder).split() == [
        f"w{t}" for t in expected
    ]


def test_a_models_further_cut_offs_apply_and_its_beams_are_refused(answer, tmp_path):
    greedy = answer("--prompt", "w9")
    narrow = saved_chat(tmp_path, generation={"do_sample": True, "epsilon_cutoff": 0.999})
    assert answer("--prompt", "w9", model=narrow) == greedy
    beams = saved_chat(tmp_path, generation={"num_beams": 2})
    assert "num_beams" in answer("--prompt", "w9", model=beams, code=1)


def test_an_adapter_changes_the_answer_unless_it_is_zero(answer, tmp_path):
    for is_zero in (True, False):
        config = LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=is_zero)
        get_peft_model(tiny_model("llama"), config).save_pretrained(tmp_path)
        adapted = answer("--prompt", "w9", "--adapter", tmp_path)
        assert (adapted == answer("--prompt", "w9")) == is_zero


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_sees_kernels_compile(is_terminal, capsys, monkeypatch):
    def double(x: int) -> int:
        return 2 * x

    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(cache, "read", lambda _: None)
    monkeypatch.setattr(cache, "write", lambda *_: None)
    with compiling.shown():
        Native(double).store()
    Native(double).store()
    assert capsys.readouterr().err.count("(double)") == is_terminal


@pytest.mark.slow
def test_a_short_prompt_waits_for_nothing_heavy(tmp_path):
    code = """if True:
        import sys
        from numbakern.cli import main
        from numbakern.models.gguf.deferred import Deferred

        def imported():
            return {"jinja2", "llguidance", "fastapi", "transformers"} & sys.modules.keys()

        Deferred.whole = property(lambda _: sys.exit("the whole tokenizer was built"))
        asking = ["generate", sys.argv[1], "--prompt", "Hello", "--max-new-tokens", "2"]
        assert (main([*asking, "--raw"]), imported()) == (0, set()), imported()
        assert (main(asking), imported()) == (0, {"jinja2"}), imported()
    """
    finish(start_python("-c", code, tiny_gguf(tmp_path / "a.gguf", "qwen2_moe", "Q8_0")))
