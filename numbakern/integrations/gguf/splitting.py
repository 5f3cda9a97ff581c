"""How text is cut into words before byte-level BPE, for each value of `tokenizer.ggml.pre`."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

from .errors import unsupported
from .metadata import Metadata

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_LLAMA3 = (_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS, _SPACES)
_QWEN2 = (_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS, _SPACES)
_QWEN35 = (
    _CONTRACTION,
    _LEAD + r"[\p{L}\p{M}]+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    _SPACES,
)
_TEKKEN = (*_CASED, r"\p{N}", _SIGNS_AND_SLASHES, _SPACES)
_O200K = (
    *(f"{word}{_CONTRACTION}?" for word in _CASED),
    r"\p{N}{1,3}",
    _SIGNS_AND_SLASHES,
    _SPACES,
)


class Splitting(NamedTuple):
    words: tuple[str, ...] = ()  # the alternatives of a regular expression; GPT-2's if none
    digits_first: bool = False  # each digit is cut out before the words are
    nfc: bool = False
    whole_words: bool = False  # a word that is a token stays one, whatever the merges would give
    adds_bos: bool = False  # where the file does not say

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.digits_first:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.words:
            steps.append(pre_tokenizers.Split(Regex("|".join(self.words)), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.words))
        return pre_tokenizers.Sequence(steps)


_BY_NAMES = {
    "gpt-2": Splitting(),
    "olmo mpt": Splitting(nfc=True),
    "starcoder refact smollm": Splitting(digits_first=True),
    "llama-bpe llama3 llama-v3": Splitting(_LLAMA3, whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": Splitting(_LLAMA3),
    "qwen2 deepseek-r1-qwen": Splitting(_QWEN2, nfc=True),
    "qwen35": Splitting(_QWEN35, nfc=True),
    "tekken pixtral": Splitting(_TEKKEN, whole_words=True, adds_bos=True),
    "gpt-4o": Splitting(_O200K, whole_words=True),
}
SPLITTINGS = {name: value for names, value in _BY_NAMES.items() for name in names.split()}


def read_splitting(metadata: Metadata) -> Splitting:
    key = "tokenizer.ggml.pre"
    if key not in metadata:
        cause = f"it has no {key} to say how text is cut into words"
        raise unsupported(metadata.path, cause, "Convert it again, with a current llama.cpp")
    if (name := metadata.text(key)) not in SPLITTINGS:
        raise metadata.refusal(key, f"and the known pre-tokenizers are {', '.join(SPLITTINGS)}")
    # The converter names a pre-tokenizer by its ids on one text. Granite 3.1's passes for Refact's
    # there, but does not cut digits out first, which shows in "a  1".
    if name == "refact" and metadata.text("general.architecture").startswith("granite"):
        return SPLITTINGS["gpt-2"]
    return SPLITTINGS[name]
