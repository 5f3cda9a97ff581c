"""The tokens that end a generation, which are those at which llama.cpp stops.

A file records one end-of-sequence token, where the original's generation config had several. The
others are known by their spelling, whatever type the file gives them.
"""

from collections.abc import Mapping, Sequence

_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|eot|>", "<|ifm|im_end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    *("</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# A model for code writes one of these when its file is done. The spellings count only where the
# GGUF file gives no id for the role.
_CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
STOP_ROLES = ("eos", "eot", "eom", *_CODE_ENDS)
STOP_SPELLINGS = frozenset(_ENDS).union(*_CODE_ENDS.values())


def _false_ends(stops: set[str], tokens: Mapping[str, int]) -> set[str]:
    """Spellings that mean something else in this vocabulary."""
    false = set()
    # In gpt-oss and Solar, <|end|> closes only one channel, and the answer follows it.
    if stops & {"<|call|>", "<|calls|>"} and stops & {"<|return|>", "<|flush|>"}:
        false.add("<|end|>")
    # In Gemma 4, PLaMo and Beam, </s> is the HTML tag.
    if stops & {"<|tool_response>", "<|plamo:eos|>"} or '<rfl:parameter name="' in tokens:
        false.add("</s>")
    return false


def find_stops(
    tokens: Sequence[str], ids: Mapping[str, int], roles: Mapping[str, int]
) -> list[int]:
    """Their ids, the end of a sequence first."""
    unnumbered = [name for role, names in _CODE_ENDS.items() if role not in roles for name in names]
    stops = [roles[role] for role in STOP_ROLES if role in roles]
    stops += [ids[name] for name in (*_ENDS, *unnumbered) if name in ids]
    false = _false_ends({tokens[i] for i in stops}, ids)
    return [i for i in dict.fromkeys(stops) if tokens[i] not in false]
