"""An MoE layer in each weight format, beside ggml on the same bytes, plain and repacked."""

from functools import partial

import torch

from bench import ggml
from numbakern import QuantizedWeight
from numbakern.moe import MoEFeedForward
from numbakern.quantized.formats import WEIGHT_FORMATS
from numbakern.speedtest import layers
from numbakern.speedtest.timing import OURS, race
from synthetic.weights import random_stored

MAIN_TYPES = ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "MXFP4")
OTHER_TYPES = (
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "IQ4_NL",
    "Q2_K",
    "Q3_K",
    "Q5_K",
    "IQ4_XS",
    *("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
    "F16",
    "BF16",
    "F32",
)
NEAREST = {"MXFP4_apart": "MXFP4", "W4A16_128": "Q4_0", "FP8_block": "Q8_0", "int8": "Q8_0"}
PEERS = {"ggml": ggml.layer, "ggml repacked": partial(ggml.layer, repacks=True)}


def random_stack(name, experts, rows, channels):
    """Each expert has the same random codes, rolled by its number."""
    codes, scales = random_stored(name, rows, channels)
    stack = torch.stack([codes.view(torch.uint8).roll(e, 0) for e in range(experts)])
    scales = scales if scales is None else torch.stack([scales] * experts)
    return QuantizedWeight(name, stack.view(codes.dtype), scales)


class FormatWorkload(layers.MoEWorkload):
    dtype = torch.float32

    def __init__(self, shape, name):
        layers.Workload.__init__(self)
        dim, inner, experts, _ = shape
        format, self.dim, self.layers = WEIGHT_FORMATS[name], dim, []
        size = 3 * experts * inner * dim // format.block * format.block_bytes
        for _ in range(-(-layers.COLD_BYTES // size)):
            with torch.device("meta"):
                layer = MoEFeedForward(*shape, activation_dtype=torch.int8)
            layer.gate.weight = torch.nn.Parameter(torch.randn(experts, dim) / dim**0.5, False)
            for number, sizes in zip(
                "123", ((inner, dim), (dim, inner), (inner, dim)), strict=True
            ):
                setattr(layer.cond_ffn, f"w{number}", random_stack(name, experts, *sizes))
                setattr(layer.cond_ffn, f"scales{number}", None)
            self.layers.append(layer)

    def contender(self, build, tokens):
        """Each layer is run once, so that no timed call builds a graph or touches new pages."""
        contender = super().contender(build, tokens)
        for turn in range(len(self.layers) * (len(self.layers) > 1)):
            contender.run(turn)
        return contender

    def weights_read(self, layer, x):
        gate, *experts = super().weights_read(layer, x)
        parts = (t for w in experts for t in (*w.stored.codes, *w.stored.scales))
        return [gate, *(t for t in parts if t is not None)]


@torch.no_grad()
def _races(shape_name, name, tokens=(1, 8, 512)):
    workload = FormatWorkload(layers.SHAPES[shape_name], name)
    for count in tokens:
        entrants = workload.entrants({OURS: layers.ours} | PEERS, count)
        suite = f"Formats, {shape_name}, {count} token{'s' * (count > 1)}"
        yield from race(suite, name, count, entrants, 0.7)


def beside_ggml(shapes=tuple(layers.SHAPES)):
    for shape_name in shapes:
        for name in MAIN_TYPES:
            yield from _races(shape_name, name)


@torch.no_grad()
def other_types():
    for name in OTHER_TYPES:
        yield from _races("Granite", name)
    for name, nearest in NEAREST.items():
        both = {OURS: name, f"{OURS}, nearest GGUF type": nearest}
        both = {key: FormatWorkload(layers.SHAPES["Granite"], n) for key, n in both.items()}
        for count in (1, 512):
            entrants = {key: partial(w.contender, layers.ours, count) for key, w in both.items()}
            yield from race(
                f"Safetensors formats, Granite, {count} at once", name, count, entrants, 0.7
            )
