"""`Int8Config`, which is also what a saved model's config.json holds."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import MetalConfig

from ...models.safetensors.saved import check_version
from ...models.safetensors.schemes import METHOD
from ...quantized.weights import is_int8

__all__ = ["METHOD", "Int8Config", "already_quantised", "method_of"]


# transformers asks only a fixed list of classes for their loading attributes. This is one that it
# treats in no other special way, and we replace all that it defines.
@register_quantization_config(METHOD)
class Int8Config(MetalConfig):
    """Pass as `quantization_config` to `from_pretrained`, to quantise while loading.

    Args:
        linears: quantise the linear layers too, not only the experts. Routers never are.
        activation_dtype: `torch.int8` rounds activations to 8 bits in small groups, for speed.
            `torch.int16` keeps 16 bits or more, which is the default for int8 weights.
        modules_to_not_convert: modules to leave in float, with all that they hold. A name matches
            whole parts of a path, and `*` any one part: "lm_head", "layers.0", "layers.*.mlp".
    """

    format_version = 1  # 2 for a model that was read in place from others' formats

    def __init__(
        self,
        linears: bool = True,
        activation_dtype: torch.dtype | None = None,
        modules_to_not_convert: Iterable[str] | None = None,
    ) -> None:
        is_int8(activation_dtype)
        if isinstance(modules_to_not_convert, str):
            raise TypeError(f"modules_to_not_convert must be a list: [{modules_to_not_convert!r}]")
        self.quant_method = METHOD
        self.linears, self.activation_dtype = linears, activation_dtype
        self.modules_to_not_convert = list(modules_to_not_convert or [])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Int8Config) and vars(self) == vars(other)

    def get(self, key: str, default: Any = None) -> Any:
        """`from_pretrained` takes the one in a `config=` that it is given for a dict."""
        return self.to_dict().get(key, default)

    def post_init(self) -> None:
        """The constructor has checked it."""

    def get_loading_attributes(self) -> dict[str, Any]:
        """The one choice that a saved model's files leave open."""
        return {"activation_dtype": self.activation_dtype}

    def to_dict(self) -> dict[str, Any]:
        activation_dtype = self.activation_dtype and str(self.activation_dtype).removeprefix(
            "torch."
        )
        return {
            **vars(self),
            "activation_dtype": activation_dtype,
            "format_version": self.format_version,
        }

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        values = dict(config_dict)
        check_version(version := values.pop("format_version", 1))
        values.pop("quant_method", None)
        if values.get("activation_dtype") in ("int8", "int16"):
            values["activation_dtype"] = getattr(torch, values["activation_dtype"])
        config, unused = super().from_dict(values, True, **kwargs)
        if version != config.format_version:
            config.format_version = version
        return (config, unused) if return_unused_kwargs else config


def method_of(config: Any) -> str | None:
    """The name of the method in any quantisation config, be it an object or a dict."""
    if config is None:
        return None
    method = (config if isinstance(config, dict) else vars(config)).get("quant_method", "unknown")
    return str(getattr(method, "value", method))


def already_quantised(how: str) -> ValueError:
    return ValueError(
        f"this model is already quantised ({how}), and numbakern starts from float weights; use "
        "its bf16 release, or dequantise it with its own library and save that first"
    )
