"""A folder of safetensors files as the description of a transformers model."""

import os
from pathlib import Path
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedConfig

from ..transformers.selection import tied_head
from .config import check_counts, empty_model
from .files import blaming, mapped, read_json
from .matrices import Source
from .names import as_in_model
from .schemes import read_scheme
from .weights import Weight, has_own_head, read_weights


class Checkpoint(NamedTuple):
    """`tensors` fills the whole model, but for a head that the config ties to the embedding.

    Linear layers and the embedding have a `QuantizedWeight` over the files, and a module of experts
    has an `Experts` under its own name. Everything else is a copy.
    """

    config: PreTrainedConfig
    generation_config: GenerationConfig
    tensors: dict[str, Weight]


def _generation_config(path: Path, config: PreTrainedConfig) -> GenerationConfig:
    if not path.is_file():
        return GenerationConfig.from_model_config(config)
    fields = read_json(path)
    with blaming(path):
        return GenerationConfig.from_dict(fields)


def read(folder: str | os.PathLike[str]) -> Checkpoint:
    """Describe the model in a folder. Its files must not change while the views are alive.

    Raises FileNotFoundError for a missing file, and ValueError for a damaged one, or for a method,
    setting or tensor that the model could not honour.
    """
    folder = Path(folder)
    fields = read_json(path := folder / "config.json")
    with blaming(path):
        check_counts(fields)
        scheme = read_scheme(fields)
        config, model = empty_model(folder)
    tensors, drafts = mapped(folder), fields.get("num_nextn_predict_layers")
    with blaming(folder):
        source = Source(as_in_model(model, tensors, drafts if type(drafts) is int else 0), scheme)
        ties = set(model.all_tied_weights_keys)
        if has_own_head(source, model):  # transformers unties it too
            ties.remove(f"{tied_head(model)}.weight")
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        weights = read_weights(source, model, ties)
    return Checkpoint(
        config, _generation_config(folder / "generation_config.json", config), weights
    )
