import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save, save_file

from numbakern.models.safetensors.files import INDEX, SINGLE, mapped

TENSORS = {
    "a": torch.arange(6.0).view(2, 3),
    "b": torch.tensor(3),
    "c": torch.ones(5, dtype=torch.bfloat16),
    "empty": torch.ones(0, 2),
}
GOOD = save(TENSORS)
ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def file_of(header, data=bytes(4)):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_index(folder, homes):
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))


def test_shards_are_read_by_their_index(tmp_path):
    for name, tensor in (TENSORS | {"stray": torch.ones(1)}).items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    write_index(tmp_path, {name: f"{name}.safetensors" for name in TENSORS})
    torch.testing.assert_close(mapped(tmp_path), TENSORS, rtol=0, atol=0)


@pytest.mark.parametrize("padding", range(4))
def test_data_need_not_be_aligned(tmp_path, padding):
    header = json.dumps({"a": ENTRY}) + " " * padding
    (tmp_path / SINGLE).write_bytes(file_of(header, torch.tensor([2.5]).numpy().tobytes()))
    assert mapped(tmp_path)["a"].tolist() == [2.5]


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        ({"a": "one", "b": "gone"}, "gone is missing"),
        ({"a": "one", "b": "two"}, "two: a is also in another shard"),
        ({"z": "one"}, "one: z is missing"),
        ({"a": "sub/one"}, "not the name of a file beside it"),
        ([], "weight_map must"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, homes, message):
    for name in ("one", "two"):
        (tmp_path / name).write_bytes(GOOD)
    write_index(tmp_path, homes)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mapped(tmp_path)


DAMAGED = {
    "ends inside its header": GOOD[:30],
    "past the end of the file": GOOD[:-1],
    "belong to no tensor": GOOD + b"x",
    "header claims": b"\xff" * 16,
    "Git LFS": b"version https:",
    "JSON is damaged": file_of("[" * 100_000),
    "a occurs twice": file_of('{"a": 1, "a": 2}'),
    "b starts at byte 0": file_of({"a": ENTRY, "b": ENTRY}),
    "absurd shape": file_of({"a": ENTRY | {"shape": [0, 2**70]}}),
    "but has 4 bytes": file_of({"a": ENTRY | {"shape": [2]}}),
    "dtype F4": file_of({"a": ENTRY | {"dtype": "F4"}}),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, message):
    (tmp_path / SINGLE).write_bytes(DAMAGED[message])
    with pytest.raises(ValueError, match=f"{SINGLE}: .*{message}"):
        mapped(tmp_path)


def flipped(changes):
    return bytes(changes.get(place, byte) for place, byte in enumerate(GOOD))


values = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists)
flips = st.dictionaries(st.integers(0, len(GOOD)), st.integers(0, 255), max_size=2).map(flipped)
headers = st.dictionaries(st.sampled_from(list(ENTRY)), values).map(
    lambda changes: file_of({"a": ENTRY | changes})
)


@seeded
@given(data=flips | headers | st.integers(0, len(GOOD)).map(lambda size: GOOD[:size]))
def test_any_header_is_refused_or_read_as_safetensors_reads_it(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / SINGLE).write_bytes(data)
    try:
        found = mapped(folder)
    except ValueError as error:
        assert SINGLE in str(error)
    else:
        torch.testing.assert_close(found, load(data), rtol=0, atol=0, equal_nan=True)
