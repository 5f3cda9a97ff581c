"""A whole transformer in one native call, on weights in any format. It knows no transformers."""

from ..quantized.low_rank import LowRank
from .cache import Cache
from .description import Attention, Block, Description, FeedForward, Linear, Mixture, Norm, Turns
from .model import Decoder
from .switch import is_enabled, set_enabled

__all__ = [
    "Attention",
    "Block",
    "Cache",
    "Decoder",
    "Description",
    "FeedForward",
    "Linear",
    "LowRank",
    "Mixture",
    "Norm",
    "Turns",
    "is_enabled",
    "set_enabled",
]
