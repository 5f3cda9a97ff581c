"""What `numbakern.load` takes, and what it refuses."""

import json

import huggingface_hub
import pytest
import torch

import numbakern
from numbakern.cli import main
from synthetic.gguf_files import TEXTS, converted, original, tiny_gguf, write
from synthetic.models import tiny_model, tiny_tokenizer
from tests.support import run_python


def format_of(model):
    return model.lm_head.weight.stored.format.name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    tiny_gguf(folder / "A.GGUF", types="MXFP4")
    (folder / "split").mkdir()
    tiny_gguf(folder / "split/b.gguf", types="Q8_0", tensors_per_part=11)
    return folder


def test_a_file_a_first_part_and_a_folder(folder):
    model, tokenizer = numbakern.load(folder / "A.GGUF", dtype="bfloat16")
    assert (format_of(model), model.dtype, model.training) == ("MXFP4", torch.bfloat16, False)
    assert tokenizer.decode(tokenizer.encode("Hello"), skip_special_tokens=True) == "Hello"
    assert format_of(numbakern.load(folder / "split")[0]) == "Q8_0"
    assert format_of(numbakern.load(str(folder), "split/b-00001-of-00002.gguf")[0]) == "Q8_0"


def test_the_hub_gives_all_parts_of_the_chosen_file(folder, monkeypatch):
    names, fetched = [str(path.relative_to(folder)) for path in folder.rglob("*.*")], []

    def download(name, file, revision):
        fetched.append(file)
        return str(folder / file)

    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda *_, **__: ["config.json", *names]
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match=r"several.*: A.GGUF, split/b-00001-of-00002.gguf$"):
        numbakern.load("some/model")
    model, _ = numbakern.load("some/model", "split/b-00001-of-00002.gguf", revision="v2")
    assert format_of(model) == "Q8_0"
    assert fetched == [f"split/b-0000{part}-of-00002.gguf" for part in (1, 2)]


def test_a_float_model_becomes_int8(tmp_path):
    for part in (tiny_model("mixtral"), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    model, tokenizer = numbakern.load(tmp_path, modules_to_not_convert=["q_proj"])
    assert format_of(model) == "int8"
    assert type(model.model.layers[0].self_attn.q_proj.weight) is torch.nn.Parameter
    assert tokenizer.get_vocab() == tiny_tokenizer().get_vocab()


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_methods_that_pack_across_rows_are_refused_by_name(method, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))
    with pytest.raises(ValueError, match=f"(?i){method}"):
        numbakern.load(tmp_path)


def test_bad_arguments_are_named(folder):
    file = folder / "A.GGUF"
    for arguments, options, error, message in (
        ((file,), {"device_map": "auto"}, TypeError, "no option 'device_map'"),
        ((file,), {"dtype": torch.int8}, ValueError, "dtype is torch.int8"),
        ((file,), {"activation_dtype": "int8"}, ValueError, "activation_dtype is 'int8'"),
        ((file,), {"linears": False}, ValueError, "quantised already"),
        ((file, "A.GGUF"), {}, ValueError, "leave out file"),
        ((folder, "c.gguf"), {}, FileNotFoundError, "no GGUF file 'c.gguf'.*A.GGUF"),
        (("absent.gguf",), {}, FileNotFoundError, "absent.gguf is not"),
        (("some/model:Q4_K_M",), {}, FileNotFoundError, "give some/model alone.*--file"),
        ((None,), {}, TypeError, "source is a NoneType"),
        ((__file__,), {}, ValueError, "is no .gguf file"),
    ):
        with pytest.raises(error, match=message):
            numbakern.load(*arguments, **options)


def test_the_quantize_command_saves_a_gguf_file_in_its_formats(folder, tmp_path):
    main(["quantize", str(folder), str(tmp_path / "out"), "--file", "A.GGUF"])
    model, tokenizer = numbakern.load(tmp_path / "out")
    assert format_of(model) == "MXFP4"
    assert tokenizer.chat_template


def test_a_saved_tokenizer_keeps_a_splitting_that_is_not_its_familys(tmp_path):
    contents = converted(original("qwen2"))
    contents.metadata["tokenizer.ggml.pre"] = "llama-bpe"
    model, tokenizer = numbakern.load(write(tmp_path / "a.gguf", contents))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "out")
    assert numbakern.load(tmp_path / "out")[1](TEXTS).input_ids == tokenizer(TEXTS).input_ids


def test_importing_numbakern_leaves_transformers_alone():
    assert run_python("import sys, numbakern; print('transformers' in sys.modules)") == "False\n"
