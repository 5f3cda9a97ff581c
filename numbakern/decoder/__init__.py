"""A whole transformer in one native call, on weights in any format. It knows no transformers."""

from ..quantized.low_rank import LowRank
from .blocks.attention import Attention
from .blocks.convolution import Convolution, GatedConvolution
from .blocks.delta_net import DeltaNet
from .blocks.feed_forward import FeedForward
from .blocks.indexer import Indexer
from .blocks.joins import Normed, Sum
from .blocks.latent import ByHead, LatentAttention
from .blocks.layer_input import LayerInput, LayerInputs
from .blocks.linear import Linear
from .blocks.mixture import Mixture
from .blocks.ngrams import NGrams
from .blocks.norm import Norm
from .blocks.rotary import Rotary, Turns
from .blocks.routing import Routing
from .blocks.streams import Mixer, StreamsBlock
from .cache import Cache
from .description import Block, Description
from .model import Decoder, Feed
from .switch import is_enabled, set_enabled

__all__ = [
    "Attention",
    "Block",
    "ByHead",
    "Cache",
    "Convolution",
    "Decoder",
    "DeltaNet",
    "Description",
    "Feed",
    "FeedForward",
    "GatedConvolution",
    "Indexer",
    "LatentAttention",
    "LayerInput",
    "LayerInputs",
    "Linear",
    "LowRank",
    "Mixer",
    "Mixture",
    "NGrams",
    "Norm",
    "Normed",
    "Rotary",
    "Routing",
    "StreamsBlock",
    "Sum",
    "Turns",
    "is_enabled",
    "set_enabled",
]
