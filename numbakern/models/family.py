"""What a file in `families/` says of its models."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..decoder import Description
from .gguf.conversion import Conversion
from .parts import Parts
from .settings import Settings


class Family(NamedTuple):
    model_type: str  # as in config.json
    settings: Mapping[str, Any]  # all that it knows, with their defaults
    describe: Callable[[Parts], Description]
    gguf: Conversion | None = None
    renames: Mapping[str, str] = {}  # parts of its safetensors' names, and transformers' for them
    unused: Callable[[Settings], Iterable[str]] = lambda _: ()  # modules that files may have too
    aliases: tuple[str, ...] = ()  # other model types for the same
    filed_as: str | None = None  # the family whose GGUF files it shares, if it has no `gguf`
