"""A model whose adapters are gone is saved as if it had never had any."""

import peft
import pytest

import numbakern
from tests.finetuning.pairs import FORMS, error, logits, pair
from tests.finetuning.test_experts import ON_ALL

ADAPTERS = {
    "experts": ON_ALL,
    "ends": {"target_modules": ["embed_tokens", "lm_head"]},
    "copies": {"target_modules": ["q_proj"], "modules_to_save": ["experts", "lm_head", "norm"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3]},
}


def deleted_by_transformers(model, config):
    model.add_adapter(config)
    model.delete_adapter("default")
    return model


def deleted_by_peft(model, config):
    peft.get_peft_model(model, config).delete_adapter("default")
    return model


def unloaded(model, config):
    return peft.get_peft_model(model, config).unload()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("remove", [deleted_by_transformers, deleted_by_peft, unloaded])
def test_a_model_loads_again_after_its_adapter_is_removed(remove, adapter, form, tmp_path):
    model = pair(form, tmp_path, "mixtral", tie_word_embeddings=True)[0]
    model = remove(model, peft.LoraConfig(**ADAPTERS[adapter])).eval()
    modules = dict(model.named_modules())
    model.save_pretrained(tmp_path / "saved")
    assert dict(model.named_modules()) == modules
    assert error(logits(numbakern.load(tmp_path / "saved")[0]), logits(model)) < 5e-4


def test_saving_the_model_under_an_adapter_names_the_remedy(tmp_path):
    model = peft.get_peft_model(
        pair("int8", tmp_path)[0], peft.LoraConfig(target_modules="lm_head")
    )
    with pytest.warns(UserWarning, match="PEFT's names.*merge_and_unload"):
        model.get_base_model().save_pretrained(tmp_path)
