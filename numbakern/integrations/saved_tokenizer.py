"""Keeping a GGUF file's tokenizer as it is, once it is saved in a folder.

Beside a Qwen's config, `AutoTokenizer` takes Qwen's class whatever class was saved, and that class
builds Qwen's normaliser and splitting around the saved vocabulary.
"""

from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

# In tokenizer_config.json, this makes any class take tokenizer.json whole. It lets no code run:
# only the argument that a caller gives to `AutoTokenizer` does.
AS_SAVED = {"trust_remote_code": True}


def read(name: str, hub: dict[str, Any]) -> PreTrainedTokenizerFast | None:
    """The folder's tokenizer.json as it is, or None if a family's own class saved it."""
    if get_tokenizer_config(name, **hub).get("tokenizer_class") != PreTrainedTokenizerFast.__name__:
        return None
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, **hub)
    # These are what the next save writes. Loading has used up AS_SAVED, if the folder had it.
    roles = dict.fromkeys(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
    tokenizer.init_kwargs = roles | tokenizer.init_kwargs | AS_SAVED
    return tokenizer
