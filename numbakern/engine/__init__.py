"""From text to text: one scheduler and one sampler, for the API, the command and the server."""

from .answers import Answer, Stream
from .calls import ToolCall
from .engine import Engine

__all__ = ["Answer", "Engine", "Stream", "ToolCall"]
