"""Each format's record against its publisher's decoder."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numbakern.models.safetensors.matrices import Source
from numbakern.models.safetensors.schemes import read_scheme
from numbakern.quantized import reference
from tests.safetensors_files.publishers import GROUPS, encoded, mxfp4

seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**31)


def check(parts, expected, quantization_config, format):
    scheme = read_scheme({"quantization_config": quantization_config})
    source = Source({f"w{suffix}": part for suffix, part in parts.items()}, scheme)
    stored = source.matrix("w", expected.shape)
    assert stored.format.name == format
    assert not source.tensors
    assert torch.equal(reference.dequantize(stored.format, *stored.codes, *stored.scales), expected)
    assert torch.equal(source.weight(stored).dequantize(), expected)


@pytest.mark.parametrize("scheme", ["fp8", *GROUPS])
@seeded
@given(seed=seeds, rows=st.integers(1, 300), eighths=st.integers(1, 50))
def test_weights_equal_the_publishers(scheme, seed, rows, eighths):
    torch.manual_seed(seed)
    group = GROUPS.get(scheme, {}).get("weights", {}).get("group_size")
    channels = group * (1 + eighths % 4) if group else 8 * eighths
    format = "FP8_block" if scheme == "fp8" else scheme.split()[0]
    check(*encoded(torch.randn(rows, channels), scheme), format)


@pytest.mark.parametrize("scheme", ["int8 packed", "int8 packed in 3 bits"])
@pytest.mark.parametrize("channels", [1, 6, 35])
def test_what_fills_a_rows_last_word_is_left_out(scheme, channels):
    parts, decoded, config = encoded(torch.randn(3, channels), scheme)
    assert parts["_packed"].dtype is torch.int32
    check(parts, decoded, config, "int8")


def test_packed_codes_of_two_widths_are_told_apart():
    schemes = ("W4A16_32", "int8_32 packed")
    weights = {scheme: encoded(torch.randn(5, 64), scheme) for scheme in schemes}
    groups = {
        scheme: config["config_groups"]["group_0"] for scheme, (*_, config) in weights.items()
    }
    for scheme, (parts, decoded, config) in weights.items():
        check(parts, decoded, config | {"config_groups": groups}, scheme.split()[0])


def test_a_row_too_short_to_tell_its_width_is_refused():
    parts, decoded, config = encoded(torch.randn(5, 8), "W4A16_row")
    other = encoded(decoded, "int8 packed in 3 bits")[2]
    config["config_groups"]["other"] = other["config_groups"]["group_0"]
    with pytest.raises(ValueError, match="w_packed may have 3 or 4 bits"):
        check(parts, decoded, config, "W4A16_row")


@seeded
@given(seed=seeds, rows=st.integers(1, 40), blocks=st.integers(1, 9))
def test_mxfp4_equals_transformers(seed, rows, blocks):
    torch.manual_seed(seed)
    parts, decoded, config = mxfp4(torch.empty(3, 32 * blocks, rows), exponents=(2, 253))
    check(parts, decoded.mT, config, "MXFP4_apart")
