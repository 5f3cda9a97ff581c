"""A family's description, from each kind of source, against transformers' float model."""

import json

import pytest
import torch
from transformers import AutoConfig

import numbakern
from numbakern.decoder import Decoder
from numbakern.models import families
from numbakern.models.checkpoint import Folder, GGUFFile
from numbakern.models.options import Loaded, Options
from numbakern.models.tensors import Unsupported
from synthetic.gguf_files import ARCHITECTURES, LLAMA3, converted, original, write
from synthetic.models import TOKENS, edit_config, outputs, rounded, tiny_model
from tests.integrations.test_native import FAMILIES, SHORT
from tests.safetensors_files.publishers import publish
from tests.support import worst_error

NATIVE = [
    family.model_type for name, family in families.FAMILIES.items() if name == family.model_type
]
EXACT = {"activation_dtype": torch.int16, "dtype": torch.float32}


def logits_of(checkpoint, **options):
    """A prompt, and then a token that reads the cache."""
    tensors = Loaded(checkpoint, Options.of(**options))
    decoder = Decoder(families.describe(checkpoint.config, tensors, tensors.dtype))
    cache = decoder.new_cache(len(TOKENS))
    return torch.cat([decoder(part, cache, keep=None) for part in TOKENS.split([11, 1], 1)], 1)


def error(checkpoint, expected_model, **options):
    return worst_error(logits_of(checkpoint, **options), outputs(expected_model).double())


@pytest.mark.parametrize("family", [name for name in NATIVE if name in ARCHITECTURES])
def test_a_gguf_file(family, tmp_path):
    model = original(family)
    assert error(GGUFFile(write(tmp_path / "a.gguf", converted(model))), model, **EXACT) < 1e-4


@pytest.mark.parametrize("family", NATIVE)
def test_a_float_folder_and_the_one_that_we_save_from_it(family, tmp_path):
    (model := original(family, **FAMILIES.get(family, {}))).save_pretrained(tmp_path / "float")
    numbakern.load(tmp_path / "float")[0].save_pretrained(tmp_path / "int8")
    for name in ("float", "int8"):
        assert error(Folder(tmp_path / name), rounded(model)) < 1e-4
    assert error(Folder(tmp_path / "float"), model, modules_to_not_convert=["*"]) < 1e-4


@pytest.mark.parametrize(
    ("family", "scheme"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8"), ("mixtral", "W4A16_32")]
)
def test_a_folder_that_others_have_quantised(family, scheme, tmp_path):
    sizes = {"moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": 96}
    floats = publish(tiny_model(family, **sizes), scheme, tmp_path)
    assert error(Folder(tmp_path), floats, **EXACT) < 5e-4


@pytest.mark.parametrize(
    "options",
    [{"linears": False}, {"modules_to_not_convert": ["lm_head", "layers.0", "layers.*.o_proj"]}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:modules_to_not_convert")
def test_options_mean_what_they_do_in_load(options, tmp_path):
    original("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path)
    assert error(Folder(tmp_path), numbakern.load(tmp_path, **options)[0], **options) < 1e-4


@pytest.mark.parametrize(
    "rotary",
    [
        LLAMA3,
        {"rope_type": "linear", "factor": 2.5, "rope_theta": 100.0},
        SHORT | {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 0.3, "truncate": False},
        SHORT | {"rope_type": "yarn", "beta_fast": 1.2, "beta_slow": 0.1, "attention_factor": 1.3},
        SHORT | {"rope_type": "longrope", "short_factor": [2.0] * 16, "long_factor": [2.0] * 16},
    ],
    ids=lambda rotary: rotary["rope_type"],
)
def test_rotary_positions_as_older_configs_give_them(rotary, tmp_path):
    (model := original("llama", rope_parameters=dict(rotary))).save_pretrained(tmp_path)
    old = {key.replace("rope_type", "type"): rotary[key] for key in rotary.keys() - {"rope_theta"}}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=old, rope_theta=rotary["rope_theta"])
    assert error(Folder(tmp_path), model, modules_to_not_convert=["*"]) < 1e-4
    found = families.describe(Folder(tmp_path).config, Folder(tmp_path).tensors(), torch.float32)
    torch.testing.assert_close(
        found.frequencies, model.model.rotary_emb.inv_freq, rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("family", NATIVE)
def test_the_defaults_are_those_of_transformers(family):
    kind = type(usual := AutoConfig.for_model(family))
    known = families.FAMILIES[family].settings
    ours = {
        name: getattr(value, "value", value)
        for name, value in known.items()
        if value not in (int, None)
    }
    theirs = {name: getattr(kind, name) for name in ours if hasattr(kind, name)}
    assert ours.items() >= theirs.items()
    assert known.get("rope_theta") == usual.rope_parameters.get(
        "rope_theta", known.get("rope_theta")
    )
    families.family_of(json.loads(usual.to_json_string()))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"unheard_of": 1}, "the setting unheard_of"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"hidden_act": "relu2"}, "the activation is relu2"),
        ({"rope_parameters": {"rope_type": "default", "new": 1}}, "rotary setting new"),
    ],
)
def test_a_setting_that_is_not_known_is_never_ignored(changes, reason, tmp_path):
    original("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(Unsupported, match=reason):
        logits_of(Folder(tmp_path))
