"""`quantize` and `generate`."""

import resource
import shutil
import signal

import pytest
from transformers import PreTrainedModel

from numbakern.cli import main
from synthetic.models import edit_config, edit_tensors, tiny_model, tiny_tokenizer
from tests.support import start_python


def saved(folder, model_type="mixtral", **options):
    tiny_tokenizer().save_pretrained(folder)
    tiny_model(model_type).save_pretrained(folder, **options)
    return folder


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "float")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(*arguments):
    return main([str(argument) for argument in arguments])


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def refusal(tmp_path, capsys):
    """Runs a command that must fail with one line, and change no file."""

    def refused(*arguments):
        before = snapshot(tmp_path)
        capsys.readouterr()
        assert run(*arguments) == 1
        assert snapshot(tmp_path) == before
        [line] = capsys.readouterr().err.splitlines()
        return line

    return refused


@pytest.fixture
def refusals(refusal, out):
    def both(model):
        line = refusal("quantize", model, out)
        assert refusal("generate", model, "--prompt", "w5") == line
        return line

    return both


def test_quantize_then_generate(source, out, capsys):
    answers = []
    assert run("quantize", source, out) == 0
    for model in (source, out):
        capsys.readouterr()
        assert run("generate", model, "--prompt", "w5 w6 w7", "--max-new-tokens", 5) == 0
        answer, report = capsys.readouterr()
        answers.append(answer.split())
        assert "5 new tokens at" in report
    assert answers[0] == answers[1]
    assert len(answers[0]) == 5


def test_other_folders_are_never_overwritten(source, out, tmp_path, refusal):
    (out / "src").mkdir(parents=True)
    (out / "src/app.py").write_text("print()")
    assert "pass --overwrite" in refusal("quantize", source, out)
    for config in ("", "[]", '{"port": 8080}', '{"quantization_config": {"quant_method": "fp8"}}'):
        (out / "config.json").write_text(config)
        assert "does not hold a model" in refusal("quantize", source, out, "--overwrite")
    for other in (saved(tmp_path / "other"), out / "src/app.py"):
        assert "does not hold a model" in refusal("quantize", source, other, "--overwrite")


def test_the_source_is_never_overwritten(source, out, tmp_path, refusal):
    assert run("quantize", source, out) == 0
    (tmp_path / "link").symlink_to(out)
    (tmp_path / "links").mkdir()
    for file in out.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    for pair in [(source, source), (source, tmp_path), (out, tmp_path / "link")]:
        assert "source model itself" in refusal("quantize", *pair, "--overwrite")
    assert "source model itself" in refusal("quantize", tmp_path / "links", out, "--overwrite")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_our_folder_is_replaced_unless_it_holds_more(source, has_manifest, refusal):
    before, out = snapshot(source), source / "int8"
    assert run("quantize", source, out) == 0
    if not has_manifest:
        (out / "numbakern_files.json").unlink()
    for name, make, remove in (
        ("notes.txt", "touch", "unlink"),
        ("adapter_model.safetensors", "touch", "unlink"),
        (".git", "mkdir", "rmdir"),
    ):
        getattr(out / name, make)()
        assert f"also holds {name}," in refusal("quantize", source, out, "--overwrite")
        getattr(out / name, remove)()
    (out / "tokenizer.json").unlink()
    (out / "tokenizer.json").symlink_to(source / "tokenizer.json")
    assert "also holds tokenizer.json" in refusal("quantize", source, out, "--overwrite")
    (out / "tokenizer.json").unlink()
    assert run("quantize", source, out, "--overwrite", "--experts-only") == 0
    assert '"linears": false' in (out / "config.json").read_text()
    assert snapshot(source).items() >= before.items()
    saved(out)  # a float model, under the very names that we wrote
    assert "does not hold a model" in refusal("quantize", source, out, "--overwrite")


def test_missing_tensors_are_named(tmp_path, source, refusals):
    sharded = saved(tmp_path / "sharded", max_shard_size="100KB")
    shutil.copy(*sorted(sharded.glob("*.safetensors"))[1:3])
    assert "is missing model.layers.0." in refusals(sharded)
    for key in (
        "lm_head.weight",
        "model.norm.weight",
        "model.layers.1.block_sparse_moe.experts.3.w1.weight",
    ):
        edit_tensors(saved(source), {key: None})
        edit_config(source, architectures=None)
        assert f"is missing {key}," in refusals(source)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("hidden_size", "64", "'hidden_size' expected int"),
        ("hidden_size", 128, "is [160, 64] in the checkpoint, but [160, 128]"),
        ("intermediate_size", 50, "down_proj is [8, 64, 48] in the checkpoint"),
        ("num_hidden_layers", 10**12, "num_hidden_layers is 1000000000000"),
        ("num_local_experts", 10**7, "num_local_experts is 10000000"),
        ("vocab_size", 10**10, "vocab_size is 10000000000"),
        ("intermediate_size", 10**7, "correct the sizes"),
    ],
)
def test_a_bad_config_value_is_named(source, key, value, message, refusals):
    edit_config(source, **{key: value})
    assert message in refusals(source)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_settings_as_windows_saves_them(source, out, name, refusals):
    text = (source / name).read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (source / name).write_text(text, encoding=encoding)
        assert all(word in refusals(source) for word in (name, "byte-order mark"))
    (source / name).write_text(text, newline="\r\n")
    assert run("quantize", source, out) == 0


def test_a_failed_write_leaves_the_old_model(source, out, refusal):
    assert run("quantize", source, out) == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        line = refusal("quantize", source, out, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {out}" in line
    assert "File too large" in line


def test_prompts_and_answers_that_do_not_fit(tmp_path, source, refusal, capsys):
    short = tmp_path / "short"
    tiny_tokenizer().save_pretrained(short)
    tiny_model("gpt2", n_positions=8).save_pretrained(short)
    assert "blank" in refusal("generate", short, "--prompt", " \n")
    assert "9 tokens, but the model has 8" in refusal("generate", short, "--prompt", "w5 " * 9)
    assert "last position, after 3 tokens" in refusal("generate", short, "--prompt", "w5 " * 6)
    assert run("generate", short, "--prompt", "w5 " * 6, "--max-new-tokens", 3) == 0
    assert run("generate", source, "--prompt", "w5 " * 130, "--max-new-tokens", 1) == 0
    assert "answer may be poor" in capsys.readouterr().err


@pytest.fixture
def after_saving(monkeypatch):
    def install(action):
        save = PreTrainedModel.save_pretrained
        monkeypatch.setattr(PreTrainedModel, "save_pretrained", lambda *a: (save(*a), action()))

    return install


def test_an_interrupted_run_leaves_nothing(source, out, tmp_path, after_saving):
    def interrupt():
        raise KeyboardInterrupt

    after_saving(interrupt)
    assert run("quantize", source, out) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["float"]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_run_that_is_told_to_end_leaves_nothing(source, out, tmp_path, number, after_saving):
    after_saving(lambda: signal.raise_signal(number))
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            run("quantize", source, out)
        assert [path.name for path in tmp_path.iterdir()] == ["float"]
        signal.signal(number, signal.SIG_IGN)  # as under nohup
        assert run("quantize", source, out) == 0
    finally:
        signal.signal(number, before)


def test_the_next_run_removes_what_a_killed_one_left_and_nothing_else(source, out, tmp_path):
    code = """if True:
        import sys, time
        from numbakern.cli import main, staging
        staging.publish = lambda *_: (print("written", flush=True), time.sleep(600))
        main(sys.argv[1:])
    """
    (foreign := tmp_path / ".out.partial-mine/new").mkdir(parents=True)
    process = start_python("-c", code, "quantize", source, out)
    try:
        assert process.stdout.readline() == "written\n"
        [copy] = tmp_path.glob(".*/new/model.safetensors")
        assert run("quantize", source, out) == 0
        assert copy.exists()
    finally:
        process.kill()
        process.communicate()
    assert run("quantize", source, tmp_path / "another") == 0
    assert list(tmp_path.glob(".*")) == [foreign.parent]
    assert foreign.exists()


def test_errors_are_plain(tmp_path, refusals):
    assert refusals(tmp_path).startswith(
        f"numbakern: {tmp_path} is not a folder with a config.json"
    )
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model"])
