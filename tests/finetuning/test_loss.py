"""The chunked loss is the model's own, with no logits for all tokens."""

import pytest
import torch

from numbakern.finetuning import loss
from synthetic.models import TOKENS, tiny_model
from tests.finetuning.pairs import error, pair
from tests.finetuning.recipes import adapt
from tests.finetuning.test_experts import ON_ALL

pytestmark = pytest.mark.filterwarnings("ignore")
LABELS = TOKENS.masked_fill(TOKENS % 3 == 0, -100)
COUNT = int((LABELS[:, 1:] != -100).sum())


def gradients(model, value):
    params = [param for param in model.parameters() if param.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, params)])


@pytest.mark.parametrize("kind", ["granitemoe", "gemma2", "cohere"])
def test_the_loss_and_its_gradients_are_the_models_own(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", 5)
    if kind == "granitemoe":  # a quantised head, which is tied
        model = adapt(pair("gguf", tmp_path, kind)[0], **ON_ALL).get_base_model()
    else:
        model = tiny_model(kind, **{"final_logit_softcapping": 0.5} if kind == "gemma2" else {})
        model.get_output_embeddings().requires_grad_(False)
    loss.check_head(model, TOKENS)
    expected, rows = model(input_ids=TOKENS, labels=LABELS).loss, []
    model.get_output_embeddings().register_forward_hook(lambda _, x, y: rows.append(len(y)))
    result = loss.summed_loss(model, TOKENS, LABELS) / COUNT
    assert result.item() == pytest.approx(expected.item(), rel=1e-5)
    assert error(gradients(model, result), gradients(model, expected)) < 1e-4
    assert (max(rows), sum(rows)) == (5, COUNT)


def test_a_head_that_is_trained_or_does_more_is_refused():
    model = tiny_model("llama")
    with pytest.raises(ValueError, match="gives the head no gradient"):
        loss.summed_loss(model, TOKENS, LABELS)
    model.register_forward_hook(lambda *parts: setattr(parts[2], "logits", parts[2].logits * 1.1))
    with pytest.raises(ValueError, match="does something to its logits"):
        loss.check_head(model, TOKENS)
