"""The outside peers. One that is not installed is shown as skipped."""

import os
import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from bench import ggml
from numbakern.speedtest import layers, optimizers
from numbakern.speedtest.timing import Contender, Skip

MAX_COMPILED_TENSORS = int(os.environ.get("MAX_COMPILED_TENSORS", "10"))


def compiled_step(optimizer: torch.optim.Optimizer) -> Any:
    if len(optimizer.param_groups[0]["params"]) > MAX_COMPILED_TENSORS:
        raise Skip("takes minutes to compile; raise MAX_COMPILED_TENSORS")
    torch.compiler.reset()
    return torch.compile(optimizer.step)


def adamw_entrants(params: list[Tensor]) -> optimizers.Entrants:
    arguments = optimizers.RULES["AdamW"][1]

    def deepspeed() -> Contender:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        optimizer = DeepSpeedCPUAdam(params, fp32_optimizer_states=False, **arguments)
        return optimizers.stepping(optimizer.step, params)

    def compiled() -> Contender:
        return optimizers.stepping(compiled_step(torch.optim.AdamW(params, **arguments)), params)

    return optimizers.entrants(params) | {"DeepSpeed": deepspeed, "torch.compile": compiled}


def onnx_runtime(block_size: int | None, ours: Any) -> layers.Forward:
    """QMoE. With a block size it takes its fast path, which rounds activations to int8."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper, save_model

    experts, gate = ours.cond_ffn.tensors(), ours.gate.weight.float()

    def interleaved(a: Tensor, b: Tensor) -> Tensor:
        return torch.stack([a, b], 2).flatten(1, 2)

    tensors = {"gate": gate.T.contiguous()}
    for name, codes, scales in (
        ("fc1", interleaved(experts.w1, experts.w3), interleaved(experts.scales1, experts.scales3)),
        ("fc2", experts.w2, experts.scales2),
    ):
        tensors[name] = codes.view(torch.uint8) ^ 128
        blocks = codes.shape[-1] // (block_size or 1)
        tensors[f"{name}_scales"] = scales[..., None].repeat(1, 1, blocks) if block_size else scales
    attributes = {"k": ours.num_activated_experts, "expert_weight_bits": 8, "swiglu_fusion": 1}
    attributes |= {"activation_type": "swiglu", "activation_alpha": 1.0, "activation_beta": 0.0}
    attributes |= {"normalize_routing_weights": 1} | (
        {"block_size": block_size} if block_size else {}
    )
    inputs = ["x", "logits", "fc1", "fc1_scales", "", "fc2", "fc2_scales"]
    nodes = [
        helper.make_node("MatMul", ["x", "gate"], ["logits"]),
        helper.make_node("QMoE", inputs, ["y"], domain="com.microsoft", **attributes),
    ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["T", ours.dim]) for name in "xy"
    )
    constants = [numpy_helper.from_array(tensors.pop(name).numpy(), name) for name in list(tensors)]
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "moe", [x], [y], constants), opset_imports=versions, ir_version=9
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        save_model(model, file.name)
        del model, constants
        session = onnxruntime.InferenceSession(file.name, options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.float().numpy()})[0])


def int_mm(codes: Tensor, scales: Tensor) -> layers.Forward:
    def forward(x: Tensor) -> Tensor:
        steps = x.float().abs().amax(1, keepdim=True) / 127
        return torch._int_mm((x / steps).round().to(torch.int8), codes.T) * steps * scales

    return forward


def gpt_fast(tuning: bool, ours: Any) -> layers.Forward:
    """Index the experts, cast them and multiply, and leave it to the compiler to fuse that."""
    w1, w2, w3 = ours.cond_ffn.tensors()[:3]
    scales = [tensor.bfloat16() for tensor in ours.cond_ffn.tensors()[3:6]]
    return partial(
        _COMPILED[tuning], ours.gate.weight, w1, w2, w3, *scales, ours.num_activated_experts
    )


def _indexed(gate, w1, w2, w3, scales1, scales2, scales3, chosen, x):
    weights, ids = linear(x, gate).softmax(-1).topk(chosen)
    first = torch.einsum("td,taid->tai", x, w1[ids].to(x.dtype)) * scales1[ids]
    second = torch.einsum("td,taid->tai", x, w3[ids].to(x.dtype)) * scales3[ids]
    results = (
        torch.einsum("tai,tadi->tad", silu(first) * second, w2[ids].to(x.dtype)) * scales2[ids]
    )
    return torch.einsum("tad,ta->td", results, weights / weights.sum(-1, keepdim=True))


_COMPILED = {
    tuning: torch.compile(_indexed, dynamic=False, options={"coordinate_descent_tuning": tuning})
    for tuning in (False, True)
}

MOE_BUILDERS = layers.MOE_BUILDERS | {
    "ggml Q8_0": ggml.layer,
    "ONNX Runtime": partial(onnx_runtime, None),
    "ONNX Runtime, int8 activations": partial(onnx_runtime, 128),
    "torch fp32": partial(layers.expert_loop, partial(layers.floats, torch.float32)),
    "torch bf16": partial(layers.expert_loop, partial(layers.floats, torch.bfloat16)),
    "torch _int_mm": partial(layers.expert_loop, int_mm),
}
ONE_TOKEN_BUILDERS = MOE_BUILDERS | {
    "gpt-fast compiled": partial(gpt_fast, False),
    "gpt-fast compiled and tuned": partial(gpt_fast, True),
}
