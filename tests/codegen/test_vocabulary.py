"""Each operation against numpy or torch. test_targets.py runs these for every x86 level."""

from typing import NamedTuple

import pytest
import torch

from numbakern import codegen as c
from numbakern.codegen import FLOAT32, LANES, load, pointer, specialised, store
from numbakern.runtime.tensors import FORMATS, floats_of
from tests.support import run_kernel


class Job(NamedTuple):
    source: int
    out: int
    count: int


@specialised
def copy_kernel(source, destination, lanes=LANES):
    def copy(job: Job, _: int):
        for i in range(0, job.count, lanes):
            values = load(pointer(job.source, source) + i, job.count - i, lanes)
            store(pointer(job.out, destination) + i, values, job.count - i)

    return copy


def converted(values, dtype, lanes=LANES):
    out = torch.empty(len(values), dtype=dtype)
    kernel = copy_kernel(FORMATS[values.dtype], FORMATS[dtype], lanes)
    run_kernel(kernel, Job(values.data_ptr(), out.data_ptr(), len(out)))
    return out


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result.signbit()[~result.isnan()], expected.signbit()[~expected.isnan()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_widens_exactly(dtype):
    values = torch.arange(1 << 16).to(torch.int16).view(dtype)
    assert_same(converted(values, torch.float32), values.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lanes", [LANES, 2 * LANES])
def test_rounding_equals_torchs_at_and_around_every_tie(dtype, lanes):
    values = torch.arange(1 << 16).to(torch.int16).view(dtype).double()
    ties = ((values[1:] + values[:-1]) / 2).float()
    edges = torch.tensor([65519.9, 65520, 1e9, 3.4e38, -3.4e38])
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7FC00000], dtype=torch.int32).view(torch.float32)
    cases = torch.cat(
        [values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), edges, nans]
    )
    assert_same(converted(cases, dtype, lanes), cases.to(dtype))


def test_a_counted_store_leaves_the_rest_alone():
    source = torch.ones(3 * LANES)
    for count in range(2 * LANES + 1):
        out = torch.zeros(3 * LANES, dtype=torch.bfloat16)
        run_kernel(copy_kernel(FLOAT32, c.BFLOAT16), Job(source.data_ptr(), out.data_ptr(), count))
        assert out.tolist() == [1] * count + [0] * (3 * LANES - count)


@specialised
def function_kernel(name):
    function = getattr(c, name)

    def apply(job: Job, _: int):
        for i in range(0, job.count, LANES):
            store(pointer(job.out, FLOAT32) + i, function(load(pointer(job.source, FLOAT32) + i)))

    return apply


@pytest.mark.parametrize(
    ("name", "exact", "rtol", "atol"),
    [
        ("exp", torch.exp, 4e-7, 0),
        ("sigmoid", torch.sigmoid, 5e-7, 0),
        ("normal_cdf", torch.special.ndtr, 0, 4e-7),
    ],
)
def test_elementary_functions(name, exact, rtol, atol):
    x, out = torch.linspace(-85, 85, 1 << 16), torch.empty(1 << 16)
    x[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    run_kernel(function_kernel(name), Job(x.data_ptr(), out.data_ptr(), len(x)))
    torch.testing.assert_close(
        out.double(), exact(x.double()), rtol=rtol, atol=atol, equal_nan=True
    )


@specialised
def totals_kernel(rows, columns):
    def sums(job: Job, _: int):
        tops = c.across(pointer(job.source, FLOAT32), rows * LANES, columns, columns)
        store(pointer(job.out, FLOAT32), c.totals(load(c.grid(tops, LANES, rows))))

    return sums


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (4, 3), (4, 6), (3, 7)])
def test_totals_sum_each_cell_of_a_tile(rows, columns):
    tile, out = torch.randint(1000, (rows * columns, LANES)).float(), torch.empty(rows * columns)
    run_kernel(totals_kernel(rows, columns), Job(tile.data_ptr(), out.data_ptr(), 0))
    assert torch.equal(out, tile.sum(1))


@specialised
def total_kernel(lanes):
    def add_up(job: Job, _: int):
        pointer(job.out, FLOAT32)[0] = c.total(load(pointer(job.source, FLOAT32), None, lanes))

    return add_up


@pytest.mark.parametrize("lanes", [3, 24])
def test_total_takes_lanes_that_are_no_power_of_two(lanes):
    values, out = torch.randint(1000, (2 * lanes,)).float(), torch.empty(1)
    run_kernel(total_kernel(lanes), Job(values.data_ptr(), out.data_ptr(), 0))
    assert out == values[:lanes].sum()


def test_every_8_bit_float_widens_exactly():
    values = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    assert_same(converted(values, torch.float32), values.float())


@c.kernel
def transpose(job: Job, _: int):
    square = c.transposed(load(c.down(pointer(job.source, FLOAT32), LANES, LANES, LANES)))
    store(c.down(pointer(job.out, FLOAT32), LANES, LANES, LANES), square)


def test_a_square_is_transposed():
    square, out = torch.randn(2, LANES, LANES)
    run_kernel(transpose, Job(square.data_ptr(), out.data_ptr(), 0))
    assert torch.equal(out, square.T)


class FloatsJob(NamedTuple):
    source: c.Floats
    out: c.Floats


@c.kernel
def copy_floats(job: FloatsJob, task: int):
    job.out[task] = job.source[task + 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_dynamic_pointer_follows_its_format(dtype):
    source, out = torch.arange(-5, 5).to(dtype), torch.ones(9, dtype=torch.float16)
    target = floats_of(out)
    run_kernel(copy_floats, FloatsJob(floats_of(source), target), tasks=9)
    assert out.tolist() == source[1:].tolist()
    run_kernel(copy_floats, FloatsJob(c.Typed(), target), tasks=9)
    assert not out.any()
