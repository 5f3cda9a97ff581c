"""A language model's loss, with logits for only a few tokens at a time.

    for chunk in the tokens whose successor is learned:
        loss += cross_entropy(head(hidden[chunk]), successors[chunk])
        gradient[chunk] = d loss / d hidden[chunk]

The gradient is taken while a chunk's logits are at hand, so the head runs once in each direction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .examples import IGNORED

# Enough to pay for decoding the head's weights, and 127 MB of logits at Qwen3.5's vocabulary.
CHUNK_TOKENS = 128


def _logits(model: Any, hidden: Tensor) -> Tensor:
    """What the model's forward does after its last norm. `check_head` sees that this is all."""
    config, logits = model.config.get_text_config(), model.get_output_embeddings()(hidden).float()
    gain = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", 1) or 1)
    logits = logits if gain == 1 else logits * gain
    cap = getattr(config, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, targets: Tensor, head: Callable[[Tensor], Tensor]
    ) -> Tensor:
        total, trains = torch.zeros(()), context.needs_input_grad[0]
        gradients: list[Tensor] = []
        for part, wanted in zip(
            hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True
        ):
            with torch.set_grad_enabled(trains):
                part = part.detach().requires_grad_(trains)
                loss = functional.cross_entropy(head(part), wanted, reduction="sum")
            gradients += torch.autograd.grad(loss, part) if trains else []
            total += loss
        if trains:
            context.save_for_backward(torch.cat(gradients))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0] * gradient, None, None


def summed_loss(model: Any, ids: Tensor, labels: Tensor) -> Tensor:
    """Over the labels of a batch [B, T] that is padded on the right, and so needs no mask.

    `model` is transformers' own, with or without PEFT's layers in it. Its head must be frozen.
    """
    if any(param.requires_grad for param in model.get_output_embeddings().parameters()):
        raise ValueError("this loss gives the head no gradient; freeze it, or use the model's own")
    hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    is_learned = labels[:, 1:] != IGNORED
    targets = labels[:, 1:][is_learned]
    return _Chunked.apply(hidden[:, :-1][is_learned], targets, partial(_logits, model))


@torch.no_grad()
def check_head(model: Any, ids: Tensor) -> None:
    """Raise unless `summed_loss` computes this model's own logits."""
    theirs = model(input_ids=ids, use_cache=False, output_hidden_states=True).logits.float()
    ours = _logits(model, model.base_model(input_ids=ids, use_cache=False).last_hidden_state)
    if ours.shape != theirs.shape or (ours - theirs).norm() > 1e-3 * theirs.norm():
        raise ValueError(
            f"{type(model).__name__} does something to its logits that finetune does not know; "
            "train it from Python, with numbakern.load and TRL"
        )
