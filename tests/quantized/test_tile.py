"""The int8 micro-kernel alone, on integers that it must sum exactly."""

from typing import NamedTuple

import pytest
import torch

from numbakern.codegen import LANES, TARGET, Bytes, Singles, across, down, pointer, specialised
from numbakern.quantized.kernels import packing as p
from numbakern.quantized.kernels.tile import micro_kernel
from tests.support import run_kernel

DTYPES = {p.FLOATS: torch.float32, p.WORDS: torch.int16, p.BYTES: torch.int8}


class Job(NamedTuple):
    codes: Bytes
    packed: Bytes
    count: int
    sums: Singles


@specialised
def tile_kernel(packing, height, width):
    add_block, format, stride = (
        micro_kernel(packing, height, width),
        packing.format,
        packing.block_bytes,
    )

    def tile(job: Job, _: int):
        x = pointer(across(job.packed + p.HEADER, stride, width, width), format)
        add_block(down(job.codes, p.BLOCK, height, height), x, job.count, job.sums, 0, 0)

    return tile


@pytest.mark.parametrize("packing", DTYPES, ids=["floats", "words", "bytes"])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (4, 2), (3, 5)])
def test_a_tile_adds_each_rows_product_with_each_token(packing, height, width):
    codes = torch.randint(-128, 128, (height, p.BLOCK), dtype=torch.int8)
    for count in (1, packing.step - 1, packing.step, 3 * packing.step + 2, p.BLOCK):
        x = torch.randint(-30, 31, (width, p.BLOCK)) * (torch.arange(p.BLOCK) < count)
        packed = torch.zeros(width, packing.block_bytes, dtype=torch.uint8)
        packed[:, p.HEADER :].view(DTYPES[packing]).copy_(x)
        packed.view(torch.float32)[:, :LANES] = 0.5
        if packing is p.BYTES:  # what the offset on the weights adds, taken off in the first lane
            packed.view(torch.int32)[:, LANES] = -TARGET.code_offset * x.sum(1)
        sums = torch.ones(width, height)
        job = Job(codes.data_ptr(), packed.data_ptr(), count, sums.data_ptr())
        run_kernel(tile_kernel(packing, height, width), job)
        assert torch.equal(sums, 1 + 0.5 * (x @ codes.long().T))
