"""The tokens that end a generation."""

import pytest
import torch
from gguf import TokenType

import numbakern
from numbakern.models.checkpoint import GGUFFile
from synthetic.gguf_files import converted, original, read_tokenizer, write

FIRST_MARK = 3  # after <|endoftext|>, <|im_start|> and <|im_end|>
SPELLINGS = [
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|calls|>", "<|flush|>", "<|eot|>", "<|ifm|im_end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<eos>", "<turn|>", "<|tool_response>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>"),
    *("<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>", "<|plamo:file_separator|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
]


def marked(marks, kind=TokenType.CONTROL, **keys):
    """A model whose tokens from FIRST_MARK on are `marks`. A key that is None is left out."""
    contents, place = converted(original("qwen2")), slice(FIRST_MARK, FIRST_MARK + len(marks))
    metadata = contents.metadata
    metadata["tokenizer.ggml.tokens"][place] = marks
    metadata["tokenizer.ggml.token_type"][place] = [int(kind)] * len(marks)
    for name, value in ({"merges": ["e n"]} | keys).items():
        metadata[f"tokenizer.ggml.{name}"] = value
        if value is None:
            del metadata[f"tokenizer.ggml.{name}"]
    return contents


def stops(folder, contents):
    return GGUFFile(write(folder / "a.gguf", contents)).generation["eos_token_id"]


@pytest.mark.parametrize("mark", SPELLINGS)
def test_each_spelling_of_an_end_stops(mark, tmp_path):
    assert sorted(stops(tmp_path, marked([mark, "<|fim_prefix|>"]))) == [0, 2, 3]


@pytest.mark.parametrize(
    ("marks", "keys", "expected"),
    [
        ([], {}, [0, 2]),
        (["<|x|>", "<|eot_id|>"], {"eom_token_id": 9}, [0, 9, 4, 2]),
        (
            [],
            {"fim_pad_token_id": 7, "fim_rep_token_id": 8, "fim_sep_token_id": 9},
            [0, 7, 8, 9, 2],
        ),
        (["[PAD]"], {"fim_pad_token_id": 7, "fim_pre_token_id": 8}, [0, 7, 2]),
        (["<|end|>", "<|return|>", "<|call|>"], {}, [0, 2, 4, 5]),
        (["<|end|>", "<|return|>", "<|call|>"], {"eot_token_id": 3}, [0, 2, 4, 5]),
        (["<|end|>", "<|calls|>", "<|flush|>"], {}, [0, 2, 4, 5]),
        (["</s>", "<|tool_response>"], {}, [0, 2, 4]),
        (["</s>", '<rfl:parameter name="'], {}, [0, 2]),
        ([], {"model": "llama", "eos_token_id": None}, [2, 0]),
    ],
)
def test_roles_stop_and_an_end_that_means_something_else_does_not(marks, keys, expected, tmp_path):
    assert stops(tmp_path, marked(marks, **keys)) == expected


@pytest.mark.parametrize("kind", ["CONTROL", "USER_DEFINED", "NORMAL", "UNUSED"])
def test_an_answer_ends_there_without_it_whatever_its_type(kind, tmp_path):
    contents = marked(["<|fim_pad|>"], TokenType[kind])
    # With layers of zero, this head makes the model count: 1, 5, 4, 3, 6.
    for name, tensor in contents.tensors.items():
        tensor.fill_("norm" in name)
    for channel, (token, following) in enumerate({1: 5, 5: 4, 4: 3, 3: 6}.items()):
        contents.tensors["token_embd.weight"][token, channel] = 1
        contents.tensors["output.weight"][following, channel] = 1
    model, tokenizer = numbakern.load(write(tmp_path / "a.gguf", contents))
    answer = model.generate(torch.tensor([[1]]), max_new_tokens=4)[0, 1:]
    assert answer.tolist() == [5, 4, 3]
    assert tokenizer.decode(answer, skip_special_tokens=True) == tokenizer.decode([5, 4])
    assert tokenizer.encode("<|fim_pad|>") == [3]


@pytest.mark.parametrize(("text", "keys"), [("</s>", {}), ("zzz", {"eot_token_id": 3})])
def test_an_ordinary_piece_that_stops_is_still_cut_as_text(text, keys, tmp_path):
    assert 3 in stops(tmp_path, marked([text], TokenType.NORMAL, **keys))
    assert read_tokenizer(tmp_path / "a.gguf").tokenize(text) == list(text)


def test_suppressed_ids_that_are_no_tokens_are_dropped(tmp_path):
    path = write(tmp_path / "a.gguf", marked([], suppress_tokens=[5, 320, 319]))
    assert GGUFFile(path).generation["suppress_tokens"] == [5, 319]
