"""What several test modules share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from numbakern.codegen import table
from numbakern.moe import MoEFeedForward, reference
from numbakern.moe.experts import Experts

ROOT = Path(__file__).parent.parent
IS_LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"
BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 4e-3}


def start_python(*arguments, **environment):
    environment = (
        os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in environment.items()}
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, cwd=ROOT, **pipes
    )


def finish(process, timeout=600):
    """The output of a process, which must succeed."""
    try:
        out, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit {process.returncode}\n{out[-4000:]}\n{errors[-4000:]}"
    return out


def run_python(code, **environment):
    return finish(start_python("-c", textwrap.dedent(code), **environment))


def random_codes(*shape):
    """Codes over their whole range, with scales that keep outputs near 1."""
    scales = (torch.rand(shape[:-1]) + 0.5) / (74 * shape[-1] ** 0.5)
    return torch.randint(-128, 128, shape, dtype=torch.int8), scales


def random_experts(experts, inner, dim, gated=True, biased=False):
    pairs = [random_codes(experts, inner, dim), random_codes(experts, dim, inner)]
    pairs.append(random_codes(experts, inner, dim) if gated else (None, None))
    codes, scales = zip(*pairs, strict=True)
    biases = [torch.randn(s.shape) if biased and s is not None else None for s in scales]
    return Experts(*codes, *scales, *biases)


def random_layer(dim=128, inner=160, experts=8, chosen=2, **options):
    layer = MoEFeedForward(dim, inner, experts, chosen, **options)
    torch.nn.init.normal_(layer.gate.weight, std=dim**-0.5)
    for name, tensor in random_experts(experts, inner, dim)._asdict().items():
        setattr(layer.cond_ffn, name, tensor)
    return layer


def expected_output(layer, x):
    gate, x = layer.gate.weight.double().clone(), x.reshape(-1, layer.dim)
    routes = reference.route(x, gate, layer.num_activated_experts, layer.renormalize)
    return reference.experts(x, *routes, layer.cond_ffn.tensors(), layer.cond_ffn.activation)


def worst_error(result, expected):
    """The largest relative L2 error of any token."""
    difference = result.double().reshape(expected.shape) - expected
    return float((difference.norm(dim=-1) / expected.norm(dim=-1)).max().detach())


def parameter(*shape, dtype=torch.float32, value=None, grad=None):
    def filled(number):
        return (torch.randn(shape) if number is None else torch.full(shape, number)).to(dtype)

    param = torch.nn.Parameter(filled(value))
    param.grad = filled(grad)
    return param


def twins(params):
    """Copies with the same layouts and gradients."""
    copies = [torch.nn.Parameter(param.detach().clone()) for param in params]
    for copy, param in zip(copies, params, strict=True):
        copy.grad = None if param.grad is None else param.grad.clone()
    return copies


def train(optimizer, steps, first=0):
    """Steps with gradients that depend only on the step's number and the parameter's."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(first, first + steps):
        generator = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).bfloat16().to(param.dtype)
        optimizer.step()


def torch_writes(function):
    """Run it, and return the shapes that torch's own operators changed in place meanwhile."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    events = [e for e in profile.events() if e.name.startswith("aten::") and e.name.endswith("_")]
    return {tuple(event.input_shapes[0]) for event in events} - {()}


def run_kernel(kernel, job, tasks=1):
    record = table(job)
    for task in range(tasks):
        kernel(record.ctypes.data, task)
