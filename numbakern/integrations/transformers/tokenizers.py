"""transformers' tokenizers: from a GGUF file's, from a folder, and as the engine takes them."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from ...models.tokenizer import Tokenizer, check_unicode

# Beside a Qwen's config, `AutoTokenizer` takes Qwen's class whatever class was saved, which builds
# Qwen's normaliser and splitting around the saved vocabulary. In tokenizer_config.json, this makes
# any class take tokenizer.json whole. It lets no code run: only a caller's own argument does.
AS_SAVED = {"trust_remote_code": True}


def for_transformers(ours: Tokenizer, context: int | None = None) -> PreTrainedTokenizerFast:
    """`ours` is a GGUF file's."""
    is_added = ours.backend.whole.encode("x").special_tokens_mask or [0]
    return PreTrainedTokenizerFast(
        tokenizer_object=ours.backend.whole,
        chat_template=ours.templates,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=context,
        add_bos_token=bool(is_added[0]),
        add_eos_token=bool(is_added[-1]),
        **ours.roles,
        **AS_SAVED,
    )


def from_pretrained(name: str, hub: dict[str, Any], is_ours: bool) -> Any:
    """None for a folder that has none. transformers would make an empty one."""
    patterns = ("tokenizer*", "vocab*", "*.model")
    if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in patterns):
        return None
    saved_by = get_tokenizer_config(name, **hub).get("tokenizer_class") if is_ours else None
    if saved_by != PreTrainedTokenizerFast.__name__:
        return AutoTokenizer.from_pretrained(name, **hub)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, **hub)
    # These are what the next save writes. Loading has used up AS_SAVED, if the folder had it.
    roles = dict.fromkeys(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
    tokenizer.init_kwargs = roles | tokenizer.init_kwargs | AS_SAVED
    return tokenizer


class Theirs(Tokenizer):
    """Any of transformers', even one that is written in Python."""

    def __init__(self, theirs: Any) -> None:
        backend = getattr(theirs, "backend_tokenizer", None)
        super().__init__(backend, theirs.special_tokens_map, theirs.chat_template)
        self._theirs = theirs

    @cached_property
    def added(self) -> dict[int, Any]:
        return self._theirs.added_tokens_decoder

    @cached_property
    def specials(self) -> dict[int, str]:
        """One in Python may name a token as special, and yet not flag it so."""
        named = {*self._theirs.all_special_tokens}
        return {n: t.content for n, t in self.added.items() if t.special or t.content in named}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        return self._theirs.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _encode_marked(self, text: str) -> list[int]:
        """One in Python also cuts a text at its added tokens, and encodes each part alone."""
        if self.backend is not None:
            return super()._encode_marked(text)
        check_unicode(text)
        spellings = sorted((token.content for token in self.added.values()), key=len, reverse=True)
        pieces: list[str] = []
        for part in re.split(f"({'|'.join(map(re.escape, spellings))})", text):
            unmarked = part.replace(self._mark, "")
            pieces += self._theirs.tokenize(unmarked, split_special_tokens=unmarked != part)
        return self._theirs.convert_tokens_to_ids(pieces)

    def piece(self, token: int) -> str | None:
        return self._theirs.convert_ids_to_tokens(token) if self._has(token) else None

    @cached_property
    def _size(self) -> int:
        return max(self._theirs.get_vocab().values()) + 1

    def _has(self, token: int) -> bool:
        """A model may have more logits than that, for which one in Python would raise."""
        return token < self._size

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._theirs.decode(
            [*filter(self._has, tokens)],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
