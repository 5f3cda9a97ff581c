"""The MoE layer as llama.cpp computes it: a ggml graph, router included.

GGML_LIBRARY may name another build of libggml-cpu.so, such as one for AVX2 alone.
"""

import ctypes
import os
import weakref
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numbakern.speedtest.timing import Skip

F32, Q8_0 = 0, 8
_EXTRA_AT = 320  # bytes into a ggml_tensor: what its buffer keeps for it
_WORD = ctypes.c_int64  # every argument that we pass is a pointer or an integer


class _Parameters(ctypes.Structure):
    _fields_ = (("size", _WORD), ("buffer", _WORD), ("no_alloc", ctypes.c_bool))


class _Plan(ctypes.Structure):
    _fields_ = (("work_size", _WORD), ("work_data", _WORD), ("rest", _WORD * 5))


@cache
def _library() -> ctypes.CDLL:
    if not (package := find_spec("llama_cpp")):
        raise Skip("llama-cpp-python is not installed")
    native = Path(package.origin).with_name("lib") / "libggml-cpu.so"
    library = ctypes.CDLL(os.environ.get("GGML_LIBRARY") or str(native))
    library.ggml_cpu_init()
    library.ggml_init.restype, library.ggml_graph_plan.restype = _WORD, _Plan
    return library


def _call(name: str, *arguments: int) -> int:
    function = _library()[f"ggml_{name}"]
    function.restype = _WORD
    return function(*map(_WORD, arguments))


class _Context:
    def __init__(self, size: int, holds_data: bool = True) -> None:
        self.memory = torch.empty(size + (4 << 20), dtype=torch.uint8)
        self.address = _library().ggml_init(
            _Parameters(len(self.memory), self.memory.data_ptr(), not holds_data)
        )

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: _call(name, self.address, *arguments)

    def view(self, tensor: int, dtype: torch.dtype) -> Tensor:
        start = _call("get_data", tensor) - self.memory.data_ptr()
        return self.memory[start : start + _call("nbytes", tensor)].view(dtype)


def _q8_0(context: _Context, codes: Tensor, scales: Tensor) -> int:
    """The same weights exactly: each block of 32 codes carries its row's scale."""
    tensor = context.new_tensor_3d(Q8_0, *reversed(codes.shape))
    blocks = context.view(tensor, torch.int8).view(*codes.shape[:2], -1, 34)
    blocks[..., :2] = scales.half()[..., None, None].view(torch.int8)
    blocks[..., 2:] = codes.view(*codes.shape[:2], -1, 32)
    return tensor


def _repacking_buffer_type() -> int:
    registry, name = _call("backend_cpu_reg"), ctypes.c_char_p(b"ggml_backend_dev_get_extra_bufts")
    address = _call(
        "backend_reg_get_proc_address", registry, ctypes.cast(name, ctypes.c_void_p).value
    )
    kinds = ctypes.CFUNCTYPE(ctypes.POINTER(_WORD), _WORD)(address)(
        _call("backend_reg_dev_get", registry, 0)
    )
    for kind in takewhile(bool, kinds):
        if b"REPACK" in ctypes.string_at(_call("backend_buft_name", kind)):
            return kind
    raise Skip("this build does not repack")


def _blocks(context: _Context, weights: list[Any], repacks: bool) -> list[int]:
    """Copies of `QuantizedWeight`s in GGUF's own types."""
    from gguf import GGMLQuantizationType

    kinds = [GGMLQuantizationType[weight.stored.format.name] for weight in weights]
    tensors = [
        context.new_tensor_3d(k, *reversed(w.shape)) for k, w in zip(kinds, weights, strict=True)
    ]
    kind = _repacking_buffer_type() if repacks else _call("backend_cpu_buffer_type")
    buffer = context.backend_alloc_ctx_tensors_from_buft(kind)
    weakref.finalize(context, _call, "backend_buffer_free", buffer)
    for tensor, weight in zip(tensors, weights, strict=True):
        if repacks and not _WORD.from_address(tensor + _EXTRA_AT).value:
            raise Skip("ggml does not repack this type on this CPU")
        (codes,) = weight.stored.codes
        _call("backend_tensor_set", tensor, codes.data_ptr(), 0, codes.nbytes)
    return tensors


def layer(ours: Any, repacks: bool = False) -> Any:
    """Our int8 weights become Q8_0, and any other format stays as it is."""
    experts, chosen = ours.cond_ffn.tensors(), ours.num_activated_experts
    (count, inner, dim), is_int8 = experts.w1.shape, experts.scales1 is not None
    weights = _Context(is_int8 * 3 * experts.w1.numel() * 34 // 32 + 4 * count * dim)
    if is_int8:
        w1, w2, w3 = (_q8_0(weights, *pair) for pair in zip(experts[:3], experts[3:6], strict=True))
    else:
        weights.blocks = _Context(0, holds_data=False)
        w1, w2, w3 = _blocks(weights.blocks, experts[:3], repacks)
    gate = weights.new_tensor_2d(F32, dim, count)
    weights.view(gate, torch.float32).copy_(ours.gate.weight.flatten())
    graphs: dict[int, Any] = {}

    def build(tokens: int) -> Any:
        g = _Context(4 * tokens * (chosen * (3 * inner + 3 * dim + 8) + 2 * dim + 3 * count))
        x = g.new_tensor_2d(F32, dim, tokens)
        logits = g.mul_mat(gate, x)
        ids = g.argsort_top_k(logits, chosen)
        top = g.reshape_2d(g.get_rows(g.reshape_3d(logits, 1, count, tokens), ids), chosen, tokens)
        shares = g.reshape_3d(g.soft_max(top), 1, chosen, tokens)
        rows = g.reshape_3d(x, dim, 1, tokens)
        hidden = g.swiglu_split(g.mul_mat_id(w1, rows, ids), g.mul_mat_id(w3, rows, ids))
        results = g.mul(g.mul_mat_id(w2, hidden, ids), shares)
        y, *others = (
            g.view_2d(results, dim, tokens, 4 * dim * chosen, 4 * dim * a) for a in range(chosen)
        )
        for other in others:
            y = g.add(y, other)
        graph = g.new_graph()
        _call("build_forward_expand", graph, y)
        plan = _library().ggml_graph_plan(_WORD(graph), torch.get_num_threads(), None)
        work = torch.empty(plan.work_size + 64, dtype=torch.uint8)
        plan.work_data = work.data_ptr()
        views = [g.view(tensor, torch.float32).view(tokens, dim) for tensor in (x, y)]
        return *views, _WORD(graph), ctypes.byref(plan), (work, weights)

    def forward(x: Tensor) -> Tensor:
        if len(x) not in graphs:
            graphs.clear()
            graphs[len(x)] = build(len(x))
        source, y, graph, plan, _ = graphs[len(x)]
        source.copy_(x)
        _library().ggml_graph_compute(graph, plan)
        return y

    return forward
