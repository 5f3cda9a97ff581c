"""Each format's record against its publisher's decoder."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numbakern.integrations.safetensors.matrices import Source
from numbakern.integrations.safetensors.schemes import read_scheme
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


@seeded
@given(seed=seeds, rows=st.integers(1, 40), blocks=st.integers(1, 9))
def test_mxfp4_equals_transformers(seed, rows, blocks):
    torch.manual_seed(seed)
    parts, decoded, config = mxfp4(torch.empty(3, 32 * blocks, rows), exponents=(2, 253))
    check(parts, decoded.mT, config, "MXFP4_apart")
