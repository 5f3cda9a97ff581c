"""A file for each family of models. Its `FAMILY` is listed here by being in this folder."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch

from ...decoder import Description
from ..family import Family
from ..gguf.places import Layout
from ..parts import Parts
from ..settings import Settings, read_settings
from ..tensors import Tensors, Unsupported

_FOUND = (import_module(f".{file.name}", __name__).FAMILY for file in iter_modules(__path__))
FAMILIES: dict[str, Family] = {
    name: family for family in _FOUND for name in (family.model_type, *family.aliases)
}


def family_of(config: Mapping[str, Any]) -> tuple[Family, Settings]:
    """Raises Unsupported unless the decoder runs this family, and knows all these settings."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise Unsupported(f"the decoder does not know the family {config.get('model_type')}")
    return family, read_settings(config, family.settings)


def describe(config: Mapping[str, Any], tensors: Tensors, dtype: torch.dtype) -> Description:
    """Every tensor finds a place in it, or this raises."""
    family, settings = family_of(config)
    description = family.describe(Parts(settings, tensors, dtype))
    tensors.finish()
    return description


def in_gguf(family: Family) -> Family:
    """The family as which a GGUF file of this one loads."""
    return FAMILIES[family.filed_as] if family.filed_as else family


def layout_of(config: Mapping[str, Any]) -> Layout:
    """How a GGUF file holds the model with this config. Raises Unsupported if none can."""
    family, settings = family_of(config)
    if (conversion := in_gguf(family).gguf) is None:
        raise Unsupported(f"GGUF has no form for the family {family.model_type}")
    return Layout(conversion, vars(settings))


def unused(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Prefixes of tensors that its files may have, and that the model leaves out."""
    try:
        family, settings = family_of(config)
    except Unsupported:
        return ()
    return tuple(f"{module}." for module in family.unused(settings))
