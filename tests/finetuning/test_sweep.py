"""Whatever PEFT does to a float model, it does to a quantised one."""

import peft
import pytest

from tests.finetuning.pairs import FORMS, error, logits, losses, pair, trainable
from tests.finetuning.recipes import METHODS, RECIPES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
CLOSE = 5e-4  # of 16-bit activations, after three steps
ROUNDING = 2.5e-2  # of every matrix to int8, once
AT_THE_ENDS = [name for name in RECIPES if any(word in name for word in ("head", "embed", "ends"))]
AT_THE_ENDS += ["plain", "tokens", "TrainableTokens", "resized"]
# PEFT's files do not hold all of these, for a float model either.
NOT_IN_THE_FILE = {"two adapters", "unfrozen block", "unfrozen weight"}
NOT_IN_THE_FILE |= {f"start {name}" for name in ("corda", "astra", "lora_ga")}
NOT_MERGED = {"biases", "alora", "Beft", "Lily", "AdaptionPrompt", "Shadow"}
NOT_MERGED |= {name for name, options in METHODS.items() if "num_virtual_tokens" in options}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "is_tied"),
    [(name, False) for name in RECIPES] + [(name, True) for name in AT_THE_ENDS],
)
def test_training_saving_and_merging(name, is_tied, form, tmp_path):
    def build():
        changes = {"tie_word_embeddings": is_tied, "attention_bias": True, "head_dim": 16}
        return pair(form, tmp_path, **changes)

    ours, theirs = map(RECIPES[name], build())
    assert trainable(ours) == trainable(theirs)
    assert losses(ours) == pytest.approx(losses(theirs), abs=CLOSE / 5)
    expected = logits(theirs.eval())
    assert error(logits(ours.eval()), expected) < CLOSE
    if name not in NOT_IN_THE_FILE:
        ours.save_pretrained(tmp_path / "adapter")
        for base in build():
            if name == "resized":
                base.resize_token_embeddings(expected.shape[-1])
            again = peft.PeftModel.from_pretrained(
                base, tmp_path / "adapter", strict_adapter_check="error"
            )
            assert error(logits(again), expected) < CLOSE
    if name not in NOT_MERGED:
        if is_tied and name == "both ends":  # PEFT adds to the shared weight twice
            expected = logits(theirs.merge_and_unload())
        assert error(logits(ours.merge_and_unload()), expected) < ROUNDING
