"""Compile the kernels into the cache, as a step in building a container image."""

import argparse
from itertools import product

import torch

from ..codegen import TARGET, Native, cache
from ..moe.activations import ACTIVATIONS, activate_back_kernel, activate_kernel
from ..moe.kernels import combine, experts_kernel
from ..moe.routing_kernels import logits_kernel, route_kernel
from ..optim.adagrad import ADAGRAD
from ..optim.adam import ADAM
from ..optim.kernels import squares_kernel, step_kernel, update_kernel
from ..optim.members import variant
from ..optim.options import Precision
from ..optim.sgd import SGD
from ..optim.state import KERNEL_DTYPES, storage
from ..quantized.matmul import matmul_kernel
from ..quantized.packing import BYTES, FLOATS, WORDS, pack_kernel
from ..quantized.projection import project_back_kernel, project_kernel
from ..quantized.transposed import transposed_matmul
from ..runtime.fingerprints import native_fingerprint
from ..runtime.tensors import FLOAT_DTYPES, FORMATS
from .progress import progress

_PRECISIONS = [
    *((dtype, Precision()) for dtype in KERNEL_DTYPES),
    (torch.bfloat16, Precision(master_weights=True)),
    (torch.float16, Precision(master_weights=True)),
    (torch.bfloat16, Precision(stochastic_rounding=True)),
    (torch.bfloat16, Precision(state_dtype=torch.float32)),
    (torch.float32, Precision(state_dtype=torch.bfloat16)),
]


def optimizer_kernels() -> list[Native]:
    """Each rule with each precision option, and the rarer numbers of moments in float32."""
    usual = product(((ADAM, 2), (SGD, 1), (ADAGRAD, 1)), _PRECISIONS)
    rare = product(((ADAM, 3), (SGD, 0)), _PRECISIONS[:2])
    updates = [
        update_kernel(variant(rule, moments, dtype, dtype, storage(dtype, precision)))
        for (rule, moments), (dtype, precision) in (*usual, *rare)
    ]
    return [step_kernel, *updates, *(squares_kernel(FORMATS[dtype]) for dtype in KERNEL_DTYPES)]


def layer_kernels() -> list[Native]:
    """Every one that there is."""
    return [
        *(
            experts_kernel,
            combine,
            route_kernel,
            project_kernel,
            project_back_kernel,
            transposed_matmul,
        ),
        *(
            family(packing)
            for family in (pack_kernel, matmul_kernel)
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


_JOBS = {"optim": optimizer_kernels, "moe": layer_kernels}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=_JOBS, help="the optimizers, or the int8 layers")
    parser.epilog = (
        "The cache is for one kind of CPU. For an image that runs on several, set NUMBAKERN_CPU "
        "to a level that they all have (such as avx2), both now and when it runs."
    )


def run(arguments: argparse.Namespace) -> None:
    chosen = [_JOBS[arguments.only]] if arguments.only else _JOBS.values()
    kernels = [native_fingerprint, *(kernel for job in chosen for kernel in job())]
    for kernel in progress(kernels, "compiling"):
        if kernel.object_code() != cache.read(kernel.symbol):
            raise OSError(
                f"cannot write to {cache.folder()}; set NUMBAKERN_CACHE_DIR to a writable folder"
            )
    print(f"{len(kernels)} kernels for {TARGET} are in {cache.folder()}")
