"""A GGUF file as the description of a transformers model."""

import copy
import os
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from .config import read_config
from .container import open_container
from .families import read_family
from .generation import read_generation_config
from .vocabulary import read_vocabulary
from .weights import Weight, read_weights


class Checkpoint(NamedTuple):
    """`tensors` fills the whole model, but for a head that the config ties to the embedding.

    Under a parameter's name lies a `Matrix`, for linear layers and the embedding, or an fp32
    tensor of the parameter's shape. Under the name of a module of experts lies an `Experts`.
    """

    config: PreTrainedConfig
    generation_config: GenerationConfig
    tensors: dict[str, Weight]


def empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    """The fp32 model with its parameters on the meta device, and its own copy of the config."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    with torch.device("cpu"):  # its buffers are computed, not loaded
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model.eval()


def read(path: str | os.PathLike[str]) -> Checkpoint:
    """Describe the model in a GGUF file, or in a split one given its first part.

    No matrix is read or copied, and the file must not change while its views are alive. Raises
    `GGUFError` if the file is damaged, or holds a family, setting, type or tensor that the model
    could not honour.
    """
    file = open_container(path)
    family, vocabulary = read_family(file.metadata), read_vocabulary(file.metadata)
    config = read_config(file, family, vocabulary)
    model = empty_model(config)
    config.architectures = [type(model).__name__]
    generation_config = read_generation_config(file.metadata, vocabulary)
    return Checkpoint(config, generation_config, read_weights(file, family, model))
