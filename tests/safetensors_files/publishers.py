"""Tiny folders as each publisher writes them, and the float weights that its decoder finds."""

import copy
import re

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from synthetic.models import edit_config

INPUTS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
W4 = {"num_bits": 4, "type": "int"}
W8 = {"num_bits": 8, "type": "int"}
FP8 = {"num_bits": 8, "type": "float"}
# The format that each is read as, and then what sets it apart.
GROUPS = {
    **{
        f"W4A16_{n}": {"weights": W4 | {"strategy": "group", "group_size": n}}
        for n in (32, 64, 128)
    },
    "W4A16_row": {"weights": W4 | {"strategy": "channel"}},
    "int8": {"weights": {"num_bits": 8, "strategy": "channel"}, "input_activations": INPUTS},
    "int8 packed": {"weights": W8 | {"strategy": "channel"}},
    "int8 packed for a tensor": {"weights": W8 | {"strategy": "tensor"}},
    **{
        f"int8_{n} packed": {"weights": W8 | {"strategy": "group", "group_size": n}}
        for n in (32, 64, 128)
    },
    "int8_32": {
        "weights": W8 | {"strategy": "group", "group_size": 32},
        "input_activations": INPUTS,
    },
    "int8_32 of four bits, for FP8 inputs": {
        "weights": W4 | {"strategy": "group", "group_size": 32},
        "input_activations": INPUTS | FP8,
    },
    **{
        f"int8 packed in {bits} bits": {"weights": W8 | {"num_bits": bits, "strategy": "channel"}}
        for bits in (2, 3, 5, 6, 7)
    },
    "FP8_row": {"weights": FP8 | {"strategy": "channel"}},
    "FP8_row for a tensor": {"weights": FP8 | {"strategy": "tensor"}},
    "FP8_block": {"weights": FP8 | {"strategy": "block", "block_structure": [128, 128]}},
}


def compressed(weight, scheme):
    """One weight's tensors by suffix, what they decode to, and the quantization_config."""
    holder = nn.Sequential(nn.Linear(*weight.shape[::-1], bias=False))
    layer = holder[0]
    layer.weight.data = weight.clone()
    groups = {"group_0": {"targets": ["Linear"], **copy.deepcopy(GROUPS[scheme])}}
    apply_quantization_config(holder, QuantizationConfig(config_groups=groups))
    args = layer.quantization_scheme.weights
    top = weight.abs().max() * (0.75 + torch.rand(layer.weight_scale.shape) / 2)
    layer.weight_scale.data = calculate_qparams(-top, top, args)[0]
    compressor = ModelCompressor.from_pretrained_model(holder)
    compressor.compress_model(holder)
    tensors = {k.removeprefix("weight"): v.clone() for k, v in layer.state_dict().items()}
    settings = compressor.quantization_config.model_dump(mode="json")
    compressor.decompress_model(holder)
    return tensors, layer.weight.detach(), settings


def fp8(weight):
    rows, channels = weight.shape
    scales = weight.abs().max() / 448 * (1 + torch.rand(-(-rows // 128), -(-channels // 128)))
    codes = (weight / scales.min()).clamp(-448, 448).to(torch.float8_e4m3fn)
    # transformers' decoder takes whole blocks only.
    padded = functional.pad(codes.float(), (0, -channels % 128, 0, -rows % 128)).to(codes.dtype)
    parts = {"weight": padded, "weight_scale_inv": scales}
    decoded = Fp8Dequantize(None).convert(parts)["weight"][:rows, :channels].contiguous()
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return {"": codes, "_scale_inv": scales}, decoded, settings


def mxfp4(weight, exponents=(120, 124)):
    """Random codes for gpt-oss's experts [E, K, N]."""
    experts, channels, rows = weight.shape
    blocks = torch.randint(256, (experts, rows, channels // 32, 16), dtype=torch.uint8)
    scales = torch.randint(*exponents, blocks.shape[:-1], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, decoded.contiguous(), {"quant_method": "mxfp4"}


def encoded(weight, scheme):
    return {"fp8": fp8, "mxfp4": mxfp4}.get(scheme, lambda w: compressed(w, scheme))(weight)


def publish(model, scheme, folder):
    """Write the quantised model, and return the float one that holds its decoded weights."""
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    floats = {name: tensor.clone() for name, tensor in load_file(file).items()}
    pattern = r"experts\.\w+_proj$" if scheme == "mxfp4" else r"(_proj\w*|\.w\d)\.weight$"
    tensors = dict(floats)
    for name in [name for name in floats if re.search(pattern, name)]:
        parts, floats[name], settings = encoded(tensors.pop(name), scheme)
        tensors |= {name + suffix: part for suffix, part in parts.items()}
    expected = type(model).from_pretrained(
        None, config=copy.deepcopy(model.config), state_dict=floats
    )
    save_file(tensors, file)
    edit_config(folder, quantization_config=settings)
    return expected.eval()
