"""Writing `Contents` through the gguf package, with one tensor in memory at a time."""

import math
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from tqdm import tqdm

from .._version import __version__
from ..models.gguf.container import open_container
from ..quantized.weights import QUANTISE_ELEMENTS
from .contents import Contents, FileTensor, typed

_WRITER = "numbakern.version"
_ARCHITECTURE, _ALIGNMENT = "general.architecture", "general.alignment"


def is_ours(path: Path) -> bool:
    try:
        return _WRITER in open_container(path).metadata
    except (OSError, ValueError):
        return False


def _encoded(name: str, tensor: FileTensor) -> np.ndarray:
    if tensor.stored:
        return tensor.stored().numpy()
    blocks = np.empty(tensor.shape_in_bytes, np.uint8)
    height = max(QUANTISE_ELEMENTS // tensor.shape[-1], 1)
    # Every other type has its values or its scales in fp16.
    largest = np.finfo(np.float32 if tensor.type in ("F32", "BF16", "MXFP4") else np.float16).max
    for number, matrix in enumerate(blocks.reshape(-1, *(1, *blocks.shape)[-2:])):
        for rows in (slice(start, start + height) for start in range(0, len(matrix), height)):
            values = tensor.values(number, rows).contiguous().numpy()
            if not (size := np.abs(values).max()) <= largest:
                remedy = "pass --type F32" if np.isfinite(size) else "check the model and adapter"
                raise ValueError(f"{name} would hold {size}, which {tensor.type} cannot; {remedy}")
            matrix[rows] = gguf.quantize(values, GGMLQuantizationType[tensor.type]).view(np.uint8)
    return blocks


def write(path: Path, contents: Contents) -> None:
    keys = contents.keys | typed({_WRITER: __version__})
    writer = GGUFWriter(path, keys.pop(_ARCHITECTURE).value)
    if _ALIGNMENT in keys:
        writer.data_alignment = keys[_ALIGNMENT].value
    for key, entry in keys.items():
        writer.add_key_value(key, entry.value, entry.type, entry.sub_type)
    for name, tensor in contents.tensors.items():
        shape, kind = tensor.shape_in_bytes, GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
    total = contents.bytes_by_type().total()
    with closing(writer), tqdm(total=total, unit="B", unit_scale=True, disable=None) as bar:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in contents.tensors.items():
            writer.write_tensor_data(_encoded(name, tensor))
            bar.update(math.prod(tensor.shape_in_bytes))
