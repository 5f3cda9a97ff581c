"""TRL's trainer with the chunked loss, and the adapter that it trains."""

from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from trl import SFTTrainer  # type: ignore[attr-defined]
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from ..integrations.transformers import experts
from .examples import IGNORED, Example
from .loss import summed_loss

# Tokens that go through the model at once. Each pass decodes every expert, so few would be slow.
PASS_TOKENS = 1024
_LEFT_ALONE = {
    *("gate", "router", "shared_expert_gate"),
    "indexer",  # which gets no gradient
    "kv_b_proj",  # which the decoder could only run as a float copy
    "per_layer_model_projection",  # which llama.cpp's adapters pass over
}
pad = DataCollatorForLanguageModeling(pad_token_id=0)  # no real token sees what follows it


def lora_config(model: Any, rank: int, alpha: float) -> LoraConfig:
    """For the experts, and nearly all linear layers but the head.

    A name comes with its parent's, or PEFT would take "gate_proj" for the experts' too.
    """
    layers, stacks, head = set(), set(), model.get_output_embeddings()
    for name, module in model.named_modules():
        short = ".".join(name.split(".")[-2:]).lstrip("0123456789.")
        if experts.holds_experts(module):
            keys = ("gate_up_proj", "up_proj", "down_proj")
            stacks |= {f"{short}.{key}" for key in keys if hasattr(module, key)}
        is_linear = isinstance(module, nn.Linear | Conv1D)
        if is_linear and module is not head and _LEFT_ALONE.isdisjoint(name.split(".")):
            layers.add(short)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_modules=sorted(layers),
        target_parameters=sorted(stacks) or None,
    )


def _passes(batch: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Rows of like length together, since padding takes as long as a token."""
    lengths, order = batch["attention_mask"].sum(1).sort(descending=True, stable=True)
    while len(order):
        longest = int(lengths[0])
        count = min(max(PASS_TOKENS // longest, 1), int((2 * lengths >= longest).sum()))
        yield {name: batch[name][order[:count], :longest] for name in ("input_ids", "labels")}
        lengths, order = lengths[count:], order[count:]


def _learned(batch: dict[str, Tensor]) -> int:
    return int((batch["labels"][:, 1:] != IGNORED).sum())


class Trainer(SFTTrainer):
    """Every learned token of a batch counts the same, however the batch is split into passes."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        ids, labels = inputs["input_ids"], inputs["labels"]
        return summed_loss(model.get_base_model(), ids, labels) / num_items_in_batch

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step, count = super().training_step, _learned(inputs)
        loss = torch.stack([step(model, part, count) for part in _passes(inputs)]).sum()
        if not loss.isfinite():
            raise RuntimeError(
                f"the loss is {float(loss)} in step {self.state.global_step + 1}; start again "
                "with a lower --learning-rate"
            )
        return loss

    @torch.no_grad()
    def mean_loss(self, examples: list[Example]) -> float:
        """Of a token. The Trainer's own evaluation would weigh the batches alike instead."""
        batch = pad([{"input_ids": ids, "labels": labels} for ids, labels in examples])
        model, count = self.model.eval(), _learned(batch)
        return sum(float(self.compute_loss(model, part, False, count)) for part in _passes(batch))

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """The checkpoints are not for sharing."""
