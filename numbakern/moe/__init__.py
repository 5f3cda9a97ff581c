"""An int8 mixture-of-experts layer that never copies or expands an expert."""

from .functional import fused_experts
from .layer import MoEFeedForward
from .sharding import shard_experts

__all__ = ["MoEFeedForward", "fused_experts", "shard_experts"]
