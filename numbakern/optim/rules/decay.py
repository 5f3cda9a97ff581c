"""Weight decay that is added to the gradient, as several rules have it."""

from ...lang import Hyperparameters, Number, multiply_add, where
from ..tracing.trace import optional


def decayed(g: Number, p: Number, decay: Number) -> Number:
    """With no decay, an infinite parameter must not make the gradient NaN."""
    return where(decay != 0, multiply_add(p, decay, g), g)


def refuse_sparse_decay(h: Hyperparameters) -> None:
    if optional(h, "weight_decay") != 0:
        raise RuntimeError(
            "weight_decay is not compatible with sparse gradients, as in torch; give the "
            "embeddings a group with weight_decay=0"
        )
