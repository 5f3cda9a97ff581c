"""What the engine runs for a source: the decoder if it can, and otherwise transformers' model."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..decoder import Decoder, Feed, is_enabled
from ..decoder.description import tensors_in
from ..models import families
from ..models.adapter import check_adapter, open_adapter
from ..models.checkpoint import Folder, GGUFFile
from ..models.gguf.errors import GGUFError
from ..models.locating import SETTINGS, folder_of, locate
from ..models.options import Loaded, Options
from ..models.tensors import Unsupported
from ..models.tokenizer import Tokenizer
from .defaults import Defaults, needs_transformers, read_defaults


class Runner(Protocol):
    """A `Decoder`, or what stands in for one."""

    vocabulary: int

    def new_cache(self) -> Any: ...

    def step(self, feeds: list[Feed]) -> Tensor: ...


class Model(NamedTuple):
    runner: Runner
    tokenizer: Tokenizer
    defaults: Defaults
    positions: int | None  # the length of its context
    has_fixed_positions: bool  # rotary ones are computed, so they never run out
    weight_bytes: int


def _bytes(tensors: Any) -> int:
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(tensors)}.values())


def _natively(name: str, options: Options, adapter: str | None) -> Model:
    if not is_enabled():
        raise Unsupported("the native decoder is turned off")
    if os.path.isfile(name):
        checkpoint: GGUFFile | Folder = GGUFFile(name)
    else:  # the weights are fetched once the settings are known to do
        families.family_of(Folder(folder_of(name, options.hub, SETTINGS)).config)
        checkpoint = Folder(folder_of(name, options.hub))
    _, settings = families.family_of(checkpoint.config)
    if setting := needs_transformers(checkpoint.generation):
        raise Unsupported(f"the generation config has {setting}")
    tokenizer = checkpoint.tokenizer()
    terms = None if adapter is None else open_adapter(adapter, checkpoint.config, options.hub)
    tensors = Loaded(checkpoint, options, terms)
    decoder = Decoder(description := families.describe(checkpoint.config, tensors, tensors.dtype))
    defaults, positions = read_defaults(checkpoint.generation), settings.max_position_embeddings
    return Model(decoder, tokenizer, defaults, positions, False, _bytes(description))


def positions_of(config: Any) -> int | None:
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    return next((count for name in names if (count := getattr(config, name, 0) or 0) > 0), None)


def around(model: Any, tokenizer: Any) -> Model:
    """For a transformers model that is in memory."""
    from ..integrations.transformers.tokenizers import Theirs
    from .modules import Modules

    config = model.config.get_text_config(decoder=True)
    defaults = read_defaults(model.generation_config.to_dict())
    defaults = defaults._replace(banned=())  # `generate` applies these itself
    is_fixed, size = not getattr(config, "rope_parameters", None), _bytes([*model.parameters()])
    return Model(Modules(model), Theirs(tokenizer), defaults, positions_of(config), is_fixed, size)


def open_model(source: Any, file: str | None, adapter: Any, given: Mapping[str, Any]) -> Model:
    options, adapter = Options.of(**given), None if adapter is None else os.path.expanduser(adapter)
    if adapter is not None:
        check_adapter(adapter)
    name = locate(source, file, options.hub)
    # transformers reads folders in more forms than we do, and says what is wrong with the rest.
    others = () if os.path.isfile(name) else (ValueError, LookupError, TypeError, ArithmeticError)
    try:
        return _natively(name, options, adapter)
    except (Unsupported, *others) as error:
        if adapter is not None and os.path.isfile(adapter):
            if isinstance(error, GGUFError):
                raise
            raise ValueError(
                f"the adapter {adapter} runs only on the native decoder, but {error}; give the "
                "folder that PEFT saved"
            ) from None
    from ..integrations.transformers.pretrained import Pretrained

    found = Pretrained(name, None, options)
    if (tokenizer := found.tokenizer()) is None:
        raise FileNotFoundError(f"{source} has no tokenizer; save one into that folder")
    return around(found.model() if adapter is None else found.adapted(adapter), tokenizer)
