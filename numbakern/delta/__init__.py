"""The gated delta rule with its gradients, for training. The decoder has it for inference."""

from .rule import MAX_WIDTH, gated_delta_rule

__all__ = ["MAX_WIDTH", "gated_delta_rule"]
