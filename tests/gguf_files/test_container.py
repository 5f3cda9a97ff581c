"""The container: maps, split files, and bytes that are wrong."""

import contextlib
import gc
import struct
import sys
import tracemalloc
from pathlib import Path

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numbakern.models.gguf.container import open_container
from numbakern.models.gguf.errors import GGUFError
from numbakern.models.gguf.header import parse
from synthetic.gguf_files import (
    Contents,
    converted,
    original,
    read,
    read_tokenizer,
    reference_model,
    tiny_gguf,
    worst_error,
    write,
)


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def array(kind, count):
    return key(b"list", 9, struct.pack("<IQ", kind, count))


def tensor(name=b"w", sizes=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def file(keys=(), tensors=(), version=3, counts=None):
    start = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    header = b"".join([start, *keys, *tensors])
    return header + bytes(-len(header) % 32 + 256)


BAD = {
    "it is empty": b"",
    "byte 0 runs past the file's end": b"GGUF",
    "no GGUF file": b"version https://git-lfs.github.com/spec/v1",
    "version is 1": file(version=1),
    f"{2**60} tensors": file(counts=(2**60, 0)),
    f"{2**60} keys": file(counts=(0, 2**60)),
    f"list claims {2**60} items": file([array(8, 2**60)]),
    "byte 52 runs past the file's end": file([array(4, 2**20)]),
    "byte 37 runs past the file's end": file([key(b"k", 8, struct.pack("<Q", 2**63))]),
    "list has values of type 9": file([array(9, 1)]),
    "k has values of type 77": file([key(b"k", 77, b"")]),
    "not UTF-8": file([key(b"\xff", 0, b"\0")]),
    "a name has 2000 characters": file([key(b"k" * 2000, 0, b"\0")]),
    "k appears twice": file([key(b"k", 0, b"\0")] * 2),
    "general.alignment is 0": file([key(b"general.alignment", 0, b"\0")]),
    "general.alignment is 24": file([key(b"general.alignment", 0, b"\x18")]),
    "w appears twice": file(tensors=[tensor(), tensor(offset=128)]),
    "w claims 5 dimensions": file(tensors=[tensor(sizes=[1] * 5)]),
    "w is [0]": file(tensors=[tensor(sizes=[0])]),
    "not whole blocks of Q4_K": file(tensors=[tensor(kind=12)]),
    "w ends at byte 324, but the file has 320": file(tensors=[tensor(sizes=[65])]),
    "w ends at byte": file(tensors=[tensor(sizes=[2**63, 2**63])]),
    "v is at offset 96": file(tensors=[tensor(), tensor(b"v", offset=96)]),
    "w has type 999": file(tensors=[tensor(kind=999)]),
    "w is Q8_1, which the gguf package cannot decode": file(tensors=[tensor(kind=9)]),
    "w is I32": file(tensors=[tensor(kind=26)]),
}


@contextlib.contextmanager
def at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_its_cause(cause, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(BAD[cause])
    with at_most(2**20), pytest.raises(GGUFError) as caught:
        read(path)
    assert str(caught.value).startswith(str(path))
    assert cause in str(caught.value)


@pytest.mark.parametrize("field", [array(8, 2**28), key(b"k", 8, struct.pack("<Q", 2**31))])
def test_a_large_file_does_not_make_an_absurd_length_plausible(field, tmp_path):
    with (path := tmp_path / "a.gguf").open("wb") as opened:
        opened.write(file([field]))
        opened.truncate(2**32)
    with at_most(2**20), pytest.raises(GGUFError, match="damaged"):
        read(path)


def test_a_big_endian_file_is_refused(tmp_path):
    path = write(tmp_path / "a.gguf", converted(original("llama")), endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(GGUFError, match="big-endian"):
        read(path)


def test_only_a_file_is_opened(tmp_path):
    for path in (tmp_path, tmp_path / "absent.gguf"):
        with pytest.raises(FileNotFoundError, match=path.name):
            read(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
def test_a_file_larger_than_memory_is_mapped_read_only(tmp_path):
    with (path := tmp_path / "huge.gguf").open("wb") as opened:
        opened.write(file(tensors=[tensor(sizes=(2**18, 2**20))]))
        opened.truncate(2**40 + 96)
    data = open_container(path).tensors["w"].data
    gc.collect()  # the view alone keeps the map alive
    (line,) = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line
    ]
    span, permissions = line.split()[:2]
    assert (permissions, data.data_ptr()) == ("r--s", int(span.partition("-")[0], 16) + 96)
    assert (data.shape, data[-1, -1].item()) == ((2**20, 2**20), 0)
    path.unlink()


def test_metadata_and_alignment_are_as_written(tmp_path):
    values = {"general.architecture": "x", "general.alignment": 256, "a": -3, "b": 0.22, "c": True}
    values |= {"d": 2**40, "e": ["é", ""], "f": [1, 2]}
    tensors = {"v": torch.randn(3), "w": torch.randn(2, 5)}
    found = open_container(write(tmp_path / "a.gguf", Contents(values, tensors)))
    assert {name: found.metadata.get(name) for name in values} == values
    assert torch.equal(found.tensors["w"].data.view(torch.float32), tensors["w"])


@pytest.fixture
def parts(tmp_path):
    tiny_gguf(tmp_path / "a.gguf", tensors_per_part=8)
    return sorted(tmp_path.iterdir())


def test_a_split_file_is_one_model(parts):
    assert len(parts) == 3
    assert worst_error(reference_model(parts[0]), original("llama")) == 0


def test_a_later_part_points_to_the_first(parts):
    with pytest.raises(GGUFError, match=f"part 2 of 3. Give the first part, {parts[0].name}"):
        read(parts[1])


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    with pytest.raises(GGUFError, match=f"lacks its part {parts[2].name}"):
        read(parts[0])


def test_a_renamed_part_is_refused(parts):
    with pytest.raises(GGUFError, match="one of 3 parts, but its name does not say so"):
        read(parts[0].rename(parts[0].with_name("a.gguf")))


def test_a_part_in_the_wrong_place_is_named(parts):
    parts[2].replace(parts[1])
    with pytest.raises(GGUFError, match=f"{parts[1].name} says that it is part 3 of 3"):
        read(parts[0])


@pytest.mark.parametrize(
    ("size", "cause"), [(7, "is also in an earlier part"), (9, "hold 22 tensors, not 21")]
)
def test_parts_that_were_cut_elsewhere_do_not_mix(size, cause, parts, tmp_path):
    tiny_gguf(tmp_path / "b.gguf", tensors_per_part=size)
    other = tmp_path / parts[1].name.replace("a-", "b-")
    if size == 9:  # with a tensor of its own where the third part's first would be
        other.write_bytes(other.read_bytes().replace(b"blk.1.", b"blk.7."))
    other.replace(parts[1])
    with pytest.raises(GGUFError, match=cause):
        read(parts[0])


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A file's bytes, and how many of them are its header."""
    path = tiny_gguf(tmp_path_factory.mktemp("sound") / "a.gguf", "mixtral", "Q4_0")
    return path.read_bytes(), int(gguf.GGUFReader(path).data_offset)


@given(st.data())
def test_a_file_cut_anywhere_is_refused(sound, tmp_path, data):
    whole, header_size = sound
    length = data.draw(st.integers(0, header_size) | st.integers(0, len(whole) - 1))
    (path := tmp_path / "a.gguf").write_bytes(whole[:length])
    with pytest.raises(GGUFError, match=r"a\.gguf is cut"):
        read(path)


PATCHES = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\0" * 8, b"\xff" * 8, b"\1"])


@given(st.randoms(use_true_random=True), st.lists(PATCHES, min_size=1, max_size=3))
def test_a_damaged_header_loads_or_is_refused(sound, tmp_path, random, patches):
    whole, header_size = sound
    damaged = bytearray(whole)
    for patch in patches:
        start = random.randrange(header_size)
        damaged[start : start + len(patch)] = patch
    (path := tmp_path / "a.gguf").write_bytes(damaged)
    try:
        embedding = read(path).get_input_embeddings().weight
        ids = read_tokenizer(path)("Hello").input_ids
    except GGUFError as error:
        assert str(error).startswith(str(path))
    else:
        assert embedding.shape == (320, 64)
        assert all(token < 320 for token in ids)


@given(st.lists(st.text("\0\1a\xe9", max_size=9) | st.integers(250, 260).map("a".__mul__)))
def test_a_long_list_of_texts_is_read_exactly_whatever_is_among_them(odd):
    texts = [text for i, one in enumerate(odd) for text in (*map(str, range(257 + i)), one)]
    data = file([array(8, len(texts)) + b"".join(text(t.encode()) for t in texts)], [tensor()])
    assert parse(Path("a"), data).metadata == {"list": texts}


def test_a_long_list_of_texts_may_be_neither_cut_nor_other_than_utf8():
    texts = array(8, 900) + text(b"a") * 899
    with pytest.raises(GGUFError, match="at byte 8151 is not UTF-8"):
        parse(Path("a"), file([texts + text(b"\xff")], [tensor()]))
    with pytest.raises(GGUFError, match="runs past the file's end"):
        parse(Path("a"), file([texts])[:5000])
