"""The plain fp32 model that holds a file's weights: what the kernels must compute."""

import copy

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .checkpoint import Checkpoint, empty_model
from .stored import Experts, Matrix


def _experts(experts: Experts) -> dict[str, Tensor]:
    gate, up, down = (stack.dequantize() for stack in experts[:3])
    if experts.gate_bias is None or experts.up_bias is None or experts.down_bias is None:
        return {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down}
    # Only gpt-oss has biases. Its matrices are [in, out], and gate and up alternate.
    return {
        "gate_up_proj": torch.stack([gate.mT, up.mT], dim=-1).flatten(-2),
        "gate_up_proj_bias": torch.stack([experts.gate_bias, experts.up_bias], dim=-1).flatten(-2),
        "down_proj": down.mT.contiguous(),
        "down_proj_bias": experts.down_bias.clone(),
    }


def reference_model(checkpoint: Checkpoint) -> PreTrainedModel:
    """Every weight decoded by the `gguf` package, at four bytes each."""
    model = empty_model(checkpoint.config)
    state: dict[str, Tensor] = {}
    for name, weight in checkpoint.tensors.items():
        if isinstance(weight, Experts):
            state |= {f"{name}.{key}": value for key, value in _experts(weight).items()}
        else:
            state[name] = weight.dequantize() if isinstance(weight, Matrix) else weight.clone()
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    model.load_state_dict(state, assign=True)
    model.tie_weights()
    model.generation_config = copy.deepcopy(checkpoint.generation_config)
    return model
