"""`numbakern.load`. It imports transformers only when it is called."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from ..quantized.weights import is_int8
from ..runtime.tensors import FLOAT_DTYPES
from .locating import locate

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


def _float_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in FLOAT_DTYPES:
        raise ValueError(f"dtype is {dtype!r}; use 'auto', float32, bfloat16 or float16")
    return found


class Source:
    """A model that has been found, and whose parts can be read one by one."""

    def __init__(self, source: str | os.PathLike[str], file: str | None = None, **hub: Any) -> None:
        from .transformers import versions  # noqa: F401 (says what to install)

        self.name, self.hub = locate(source, file, hub), hub
        self.is_gguf = os.path.isfile(self.name)

    def config(self) -> Any:
        if self.is_gguf:
            from . import gguf

            return gguf.read(self.name).config
        from .transformers import pretrained

        return pretrained.read_config(self.name, self.hub)

    def tokenizer(self) -> Any:
        if self.is_gguf:
            from . import gguf

            return gguf.read_tokenizer(self.name)
        from . import saved_tokenizer
        from .transformers import config, pretrained

        saved = getattr(self.config(), "quantization_config", None)
        is_ours = saved and config.method_of(saved) == config.METHOD
        if is_ours and (tokenizer := saved_tokenizer.read(self.name, self.hub)) is not None:
            return tokenizer
        return pretrained.read_tokenizer(self.name, self.hub)

    def model(self, dtype: torch.dtype | str | None = None, **options: Any) -> Any:
        """`options` are those of `Int8Config`."""
        from .transformers import Int8Config, pretrained

        dtype, chosen = _float_dtype(dtype), Int8Config(**options)
        config = None if self.is_gguf else self.config()
        is_quantised = self.is_gguf or getattr(config, "quantization_config", None)
        if is_quantised and (not chosen.linears or chosen.modules_to_not_convert):
            raise ValueError(
                f"{self.name} is quantised already, so linears and modules_to_not_convert "
                "(--experts-only and --skip) cannot apply"
            )
        if self.is_gguf:
            from . import gguf

            return gguf.read_model(self.name, dtype or torch.float32, chosen.activation_dtype)
        return pretrained.read_model(self.name, config, chosen, dtype, self.hub)


def load(
    source: str | os.PathLike[str],
    file: str | None = None,
    *,
    dtype: torch.dtype | str | None = "auto",
    activation_dtype: torch.dtype | None = None,
    linears: bool = True,
    modules_to_not_convert: Iterable[str] | None = None,
    **hub: Any,
) -> tuple[Any, Any]:
    """A transformers causal language model on our kernels, and its tokenizer.

    Quantised weights are read where they lie, so their files must not change while the model is
    alive. A float model is made int8. The tokenizer is None for a folder that has none.

    Args:
        source: a GGUF file, the first part of a split one, a folder, or a name on the hub.
        file: which GGUF file of a folder or a hub name.
        dtype: of everything around the weights. "auto" is float32 for GGUF, or the config's.
        activation_dtype: `torch.int8` or `torch.int16`. None is 8 bits, except for our int8 ones.
        linears, modules_to_not_convert: as in `Int8Config`, for a float model.
        hub: `revision`, `token`, `cache_dir`, `local_files_only` and `force_download`.

    Raises ValueError or OSError, naming the file or tensor, for what it cannot run faithfully.
    """
    if unknown := sorted(hub.keys() - _HUB_OPTIONS):
        raise TypeError(
            f"load has no option {unknown[0]!r}; it takes dtype, activation_dtype, linears, "
            f"modules_to_not_convert, {', '.join(_HUB_OPTIONS)}"
        )
    dtype = _float_dtype(dtype)  # before anything is fetched
    is_int8(activation_dtype)
    found = Source(source, file, **hub)
    model = found.model(
        dtype,
        activation_dtype=activation_dtype,
        linears=linears,
        modules_to_not_convert=modules_to_not_convert,
    )
    return model, found.tokenizer()
