"""A file's settings as those of a config.json. One that nothing here reads is refused."""

from .container import Container
from .conversion import Conversion
from .errors import damaged
from .groups import Fields
from .metadata import Metadata
from .vocabulary import Vocabulary

_MAX_LAYERS = 1024
# Where a family does not read these, it has their effect only at these values.
_NEUTRAL = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "pooling_type": 0,  # none
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "rope.scaling.original_context_length")


def _layers(file: Container, keys: Metadata) -> int:
    """Without the last blocks, which only draft further tokens, if there are any such."""
    blocks = keys.count("block_count", most=_MAX_LAYERS)
    layers = blocks - keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    if not any(name.startswith(f"blk.{layers - 1}.") for name in file.tensors):
        raise damaged(file.path, f"its block_count is {blocks}, but blk.{layers - 1} is missing")
    return layers


def read_settings(file: Container, family: Conversion, vocabulary: Vocabulary) -> Fields:
    keys = file.metadata.under(family.architecture)
    hidden, context = keys.count("embedding_length"), keys.count("context_length", most=2**32)
    if keys.get("vocab_size", size := len(vocabulary.tokens)) != size:
        raise keys.invalid("vocab_size", f"the number of its tokens, {size}")
    fields: Fields = {
        "vocab_size": size,
        "hidden_size": hidden,
        "num_hidden_layers": _layers(file, keys),
        "max_position_embeddings": context,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": vocabulary.roles.get("eos"),
        "pad_token_id": None,  # an id here would keep gradients from that row of the embedding
    }
    for group in (family.attention, *family.settings):
        fields |= group(keys, file.tensors, fields)
    keys.insist(_NEUTRAL | {"rope.dimension_count": fields.get("head_dim")})
    for key in keys.unread():
        if key not in _WITHOUT_EFFECT:
            raise keys.refusal(key, "a setting that numbakern does not know for this family")
    return {family.fields.get(name, name): value for name, value in fields.items()}
