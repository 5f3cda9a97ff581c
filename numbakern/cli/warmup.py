"""Compile the kernels into the cache, as for an image: all that MODEL needs, or the usual ones."""

import argparse
from itertools import product
from typing import Any

import torch
from tqdm import tqdm

from ..codegen import FLOAT32, TARGET, Native, cache
from ..codegen.target import runs_here
from ..decoder import Decoder, Feed
from ..engine import Engine
from ..moe import MoEFeedForward
from ..moe.activations import ACTIVATIONS
from ..moe.kernels.activate import activate_back_kernel, activate_kernel, bias_back_kernel
from ..moe.kernels.combine import combine_kernel
from ..moe.kernels.router import choose_kernel, logits_kernel
from ..moe.kernels.sorting import sort_kernel
from ..optim import (
    FusedAdagrad,
    FusedAdam,
    FusedLion,
    FusedRMSprop,
    FusedRowwiseAdagrad,
    FusedSGD,
    FusedSparseAdam,
)
from ..optim.sparse.grouping import group, split
from ..optim.sparse.kernels import row_squares_kernel, rows_kernel
from ..optim.state.layout import KERNEL_DTYPES, MIN_CODED_ELEMENTS, storage_of
from ..optim.step.kernels import squares_kernel, update_kernel
from ..optim.step.members import variant
from ..optim.step.runs import Variant
from ..quantized.formats import FLOAT_FORMATS, INT8, WEIGHT_FORMATS
from ..quantized.kernels.blocks import MAX_DIRECT_TOKENS, blocks_kernel, one_token_kernel
from ..quantized.kernels.expand import expand_kernel
from ..quantized.kernels.groups import group_kernel
from ..quantized.kernels.packing import BYTES, FLOATS, WORDS, pack_kernel
from ..quantized.kernels.rowwise import rowwise_kernel
from ..quantized.kernels.transposed import transposed_kernel
from ..quantized.linear import Int8Linear
from ..quantized.planning import Rounding
from ..quantized.rows_op import rows
from ..quantized.weights import quantize
from ..runtime import numba_pool
from ..runtime.fingerprints import native_fingerprint
from ..runtime.tensors import FLOAT_DTYPES, FORMATS
from ..runtime.threads import NATIVES, get_backend
from . import compiling, loading

_PRECISIONS: list[tuple[torch.dtype, dict[str, Any]]] = [
    *((dtype, {}) for dtype in KERNEL_DTYPES),
    (torch.bfloat16, {"master_weights": True}),
    (torch.float16, {"master_weights": True}),
    (torch.bfloat16, {"stochastic_rounding": True}),
    (torch.bfloat16, {"state_dtype": torch.float32}),
    (torch.float32, {"state_dtype": torch.bfloat16}),
]


def _variant(
    kind: Any, arguments: Any, dtype: torch.dtype, options: Any, is_sparse: bool = False
) -> Variant:
    param = torch.empty(MIN_CODED_ELEMENTS, dtype=dtype, device="meta")
    optimizer = kind([param], **arguments, **options)
    update = optimizer._rule.update(optimizer.param_groups[0], is_sparse)
    kept = storage_of(param, optimizer.param_groups[0], update)
    return variant(update, dtype, dtype, kept, "ema_decay" in options, is_sparse)


def optimizer_kernels() -> list[Native]:
    """The usual rules with each option of precision, and the rarer ones without."""
    usual = product(
        ((FusedAdam, {}), (FusedSGD, {"momentum": 0.9}), (FusedAdagrad, {})), _PRECISIONS
    )
    rare = product(
        ((FusedAdam, {"amsgrad": True}), (FusedSGD, {}), (FusedLion, {}), (FusedRMSprop, {})),
        _PRECISIONS[:2],
    )
    extras = [{"state_dtype": torch.int8}, {"ema_decay": 0.999}]
    dense = [_variant(*rule, *precision) for rule, precision in (*usual, *rare)]
    dense += [_variant(FusedAdam, {}, torch.float32, options) for options in extras]
    sparse = [
        _variant(kind, {}, torch.float32, {}, is_sparse=True)
        for kind in (FusedSparseAdam, FusedAdagrad, FusedRowwiseAdagrad, FusedSGD)
    ]
    return [
        *map(update_kernel, dense),
        *(squares_kernel(FORMATS[dtype]) for dtype in KERNEL_DTYPES),
        *(split, group, row_squares_kernel(FLOAT32, FLOAT32), *map(rows_kernel, sparse)),
    ]


def layer_kernels() -> list[Native]:
    """Every one that the int8 layers have."""
    return [
        *(sort_kernel, combine_kernel, choose_kernel, bias_back_kernel, expand_kernel(INT8)),
        *map(transposed_kernel, (INT8, *FLOAT_FORMATS.values())),
        *(
            family(packing)
            for family in (pack_kernel, rowwise_kernel)
            for packing in (FLOATS, WORDS, BYTES)
        ),
        *(
            family(a)
            for family in (activate_kernel, activate_back_kernel)
            for a in ACTIVATIONS.values()
        ),
        *(
            logits_kernel(FORMATS[x], FORMATS[gate])
            for x, gate in product(FLOAT_DTYPES, (*FLOAT_DTYPES, torch.int8))
        ),
    ]


def format_kernels(name: str) -> list[Native]:
    """Those that a model in one of the other formats runs on, with its default activations."""
    format = WEIGHT_FORMATS[name]
    packing = Rounding(4, int8=True).form(format).packing
    matmuls = [family(format, packing) for family in (one_token_kernel, blocks_kernel)]
    return [group_kernel(packing), expand_kernel(format), *matmuls]


def _step_once(_: torch.dtype) -> None:
    """A parallel function compiles for the types of its arguments, so calling it is simplest."""
    dense, table = torch.ones(1, 1), torch.ones(1, 1)
    dense.grad, table.grad = torch.ones(1, 1), torch.ones(1, 1).to_sparse(1)
    FusedAdagrad([dense, table], max_grad_norm=1.0).step()


def _train_once(dtype: torch.dtype) -> None:
    linear, x = Int8Linear.from_float(torch.nn.Linear(8, 8)), torch.ones(1, 8, dtype=dtype)
    w = torch.ones(1, 8, 8)
    layer = MoEFeedForward.from_float(torch.ones(1, 8), w, w, w, 1).to(dtype)
    layer(linear.to(dtype)(x.requires_grad_())).sum().backward()
    rows(torch.zeros(1, dtype=torch.int64), *quantize(x.detach()), INT8.name, dtype)


def _answer_once(engine: Engine) -> None:
    """A matmul has one kernel for one token and one for more, and a cache may turn float32."""
    for prompts in ([[0]], [[0] * min(MAX_DIRECT_TOKENS + 1, engine.context - 1), [1]]):
        engine.generate(prompts, max_new_tokens=2)
    if isinstance(decoder := engine.model.runner, Decoder):
        decoder.step([Feed([0], decoder.new_cache(dtype=torch.float32))])


_JOBS = {"optim": (optimizer_kernels, _step_once), "moe": (layer_kernels, _train_once)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser, is_optional=True)
    parser.add_argument("--only", choices=_JOBS, help="the optimizers, or the int8 layers")
    parser.add_argument(
        "--format",
        action="append",
        default=[],
        choices=[name for name in WEIGHT_FORMATS if name != INT8.name],
        metavar="NAME",
        help="also inference in this weight format, such as Q4_K; may repeat",
    )
    parser.epilog = (
        "The cache is for one kind of CPU. For an image that runs on several, set NUMBAKERN_CPU "
        "to a level that they all have (such as avx2), both now and when it runs."
    )


def run(arguments: argparse.Namespace) -> None:
    usual = [] if arguments.model else [*_JOBS.values()]
    chosen = [_JOBS[arguments.only]] if arguments.only else usual
    kernels = [
        native_fingerprint,
        *NATIVES,
        *(kernel for listed, _ in chosen for kernel in listed()),
    ]
    kernels += [kernel for name in arguments.format for kernel in format_kernels(name)]
    if get_backend() == "numba":
        numba_pool.start()
    for kernel in tqdm(kernels, "compiling", leave=False, disable=None):
        if not kernel.store():
            raise OSError(
                f"cannot write to {cache.folder()}; set NUMBAKERN_CACHE_DIR to a writable folder"
            )
    if runs_here(TARGET):
        loops = [*product(chosen, FLOAT_DTYPES)]
        for (_, call), dtype in tqdm(loops, "compiling the loops", leave=False, disable=None):
            call(dtype)
    if arguments.model:
        engine = loading.engine(arguments)
        with compiling.shown():
            _answer_once(engine)
    print(f"the kernels for {TARGET} are in {cache.folder()}")
