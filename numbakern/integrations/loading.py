"""`numbakern.load`. It imports transformers only when it is called."""

import os
from collections.abc import Iterable
from typing import Any

import torch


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
    from ..models.options import Options

    options = Options.of(dtype, activation_dtype, linears, modules_to_not_convert, **hub)
    from .transformers.pretrained import Pretrained

    found = Pretrained(source, file, options)
    return found.model(), found.tokenizer()
