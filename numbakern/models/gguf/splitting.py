"""How text is cut into words before byte-level BPE, for each value of `tokenizer.ggml.pre`."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

from . import patterns
from .errors import unsupported
from .metadata import Metadata


class Splitting(NamedTuple):
    cuts: patterns.Cuts
    whole_words: bool = False  # a word that is a token stays one, whatever the merges would give
    # These two hold where the file does not say.
    nfc: bool = False
    adds_bos: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps = [pre_tokenizers.Split(Regex(cut), "isolated") for cut in self.cuts]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*steps, to_bytes])


_BY_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling": Splitting(
        patterns.GPT2
    ),
    "olmo mpt": Splitting(patterns.GPT2, nfc=True),
    "starcoder refact smollm command-r codeshell exaone minerva-7b mellum2": Splitting(
        patterns.STARCODER
    ),
    "falcon": Splitting(patterns.FALCON),
    "bloom poro-chat gpt3-finnish": Splitting(patterns.BLOOM),
    "viking": Splitting(patterns.VIKING),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting(
        patterns.LLAMA3, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting(patterns.LLAMA3),
    "glm4 glm5": Splitting(patterns.LLAMA3, whole_words=True),
    "minicpm5": Splitting(patterns.MINICPM5, whole_words=True),
    "qwen2 deepseek-r1-qwen": Splitting(patterns.QWEN2, nfc=True),
    "stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2": Splitting(
        patterns.QWEN2
    ),
    "qwen35": Splitting(patterns.QWEN35),
    "seed-coder": Splitting(patterns.SEED_CODER),
    "ufakzeka": Splitting(patterns.UFAKZEKA),
    "tekken pixtral": Splitting(patterns.TEKKEN, whole_words=True, adds_bos=True),
    "tekken-num3": Splitting(patterns.TEKKEN_THOUSANDS, whole_words=True, adds_bos=True),
    "gpt-4o": Splitting(patterns.O200K, whole_words=True),
    "llama4 kanana2 talkie minimax-m2": Splitting(patterns.O200K),
    "deepseek-coder": Splitting(patterns.DEEPSEEK_CODER),
    "deepseek-llm": Splitting(patterns.DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Splitting(patterns.DEEPSEEK3),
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
