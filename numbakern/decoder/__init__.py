"""A whole transformer in one native call, on weights in any format. It knows no transformers."""

from ..quantized.low_rank import LowRank
from .blocks.attention import Attention
from .blocks.feed_forward import FeedForward
from .blocks.linear import Linear
from .blocks.mixture import Mixture
from .blocks.norm import Norm
from .blocks.rotary import Rotary, Turns
from .cache import Cache
from .description import Block, Description
from .model import Decoder, Feed
from .switch import is_enabled, set_enabled

__all__ = [
    "Attention",
    "Block",
    "Cache",
    "Decoder",
    "Description",
    "Feed",
    "FeedForward",
    "Linear",
    "LowRank",
    "Mixture",
    "Norm",
    "Rotary",
    "Turns",
    "is_enabled",
    "set_enabled",
]
