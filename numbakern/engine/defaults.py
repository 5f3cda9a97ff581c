"""What a model's generation config asks of an answer, unless a request says otherwise."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from .sampling import Sampling

_UNSET = Sampling(top_k=50)  # what transformers takes where a generation config says nothing
SAMPLING = tuple(field.name for field in fields(Sampling))
# Cut-offs that come after ours, and transformers' class for each.
_LAST_CUTS = {
    "top_h": "TopHLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}
_KNOWN = """
    do_sample eos_token_id suppress_tokens bos_token_id pad_token_id decoder_start_token_id
    max_length max_new_tokens use_cache cache_implementation transformers_version disable_compile
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
"""
_OFF_AT_ONE = (
    "num_beams",
    "num_beam_groups",
    "num_return_sequences",
    "length_penalty",
    "typical_p",
)


class Defaults(NamedTuple):
    sampling: Sampling
    draws: bool  # or else it takes the likeliest token
    ends: frozenset[int]  # the tokens that end an answer
    banned: tuple[int, ...]
    last_cuts: tuple[Callable[..., Any], ...]

    def sampling_with(self, given: Mapping[str, Any]) -> Sampling:
        """A temperature above 0, or any cut-off, turns drawing on."""
        given = {name: value for name, value in given.items() if value is not None}
        sampling = replace(self.sampling, **given)
        is_drawn = self.draws or given.keys() - {"repetition_penalty"}
        return sampling if is_drawn else replace(sampling, temperature=0.0)


def _is_on(config: Mapping[str, Any], name: str) -> bool:
    return bool(config.get(name)) and not (name in _OFF_AT_ONE and config[name] == 1)


def needs_transformers(config: Mapping[str, Any]) -> str | None:
    """A setting that only transformers' `generate` applies, such as `no_repeat_ngram_size`."""
    others = config.keys() - {*SAMPLING, *_LAST_CUTS, *_KNOWN.split()}
    return next((n for n in sorted(others) if not n.startswith("_") and _is_on(config, n)), None)


def read_defaults(config: Mapping[str, Any]) -> Defaults:
    for name in ("num_beams", "watermarking_config"):
        if _is_on(config, name):
            raise ValueError(
                f"the model's generation config has {name}, which the engine cannot honour; remove "
                "it there, or call generate() on the model that numbakern.load gives"
            )
    cuts = []
    if names := [name for name in _LAST_CUTS if _is_on(config, name)]:
        import transformers

        cuts = [getattr(transformers, _LAST_CUTS[name])(config[name]) for name in names]
    usual = {name: config[name] for name in SAMPLING if config.get(name) is not None}
    ends = config.get("eos_token_id")
    return Defaults(
        sampling=replace(_UNSET, **usual),
        draws=bool(config.get("do_sample")),
        ends=frozenset([ends] if isinstance(ends, int) else ends or ()),
        banned=tuple(config.get("suppress_tokens") or ()),
        last_cuts=tuple(cuts),
    )
