"""The families with more than attention and experts, against transformers' float model."""

import copy
import json

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import numbakern
from numbakern.decoder import Decoder, Feed, reference
from numbakern.integrations.transformers.native import which_path
from numbakern.models import families
from numbakern.models.adapter import Adapter
from numbakern.models.checkpoint import Folder, GGUFFile
from numbakern.models.options import Loaded, Options
from synthetic.families import NEWER
from synthetic.gguf_files import NEWER_FILES, converted, original, reference_model, write
from synthetic.models import edit_tensors, rounded
from tests.integrations.test_native import assert_close, both_ways, generated, turned_off
from tests.safetensors_files.publishers import publish
from tests.support import worst_error

IDS = torch.randint(3, 160, (2, 40), generator=torch.Generator().manual_seed(1))
IDS[0, 20] = IDS[1, 3] = 7  # which ends a text, for n-grams
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
each_family = pytest.mark.parametrize("family", NEWER)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def decoder_of(checkpoint, adapter=None, **options):
    tensors = Loaded(checkpoint, Options.of(**options), adapter)
    return Decoder(families.describe(checkpoint.config, tensors, tensors.dtype))


def float_decoder(model, folder):
    model.save_pretrained(folder)
    return decoder_of(Folder(folder), modules_to_not_convert=["*"])


@each_family
def test_ragged_steps_and_the_reference_give_the_float_logits(family, tmp_path):
    decoder = float_decoder(model := original(family), tmp_path)
    expected, caches, found = model(IDS).logits, [decoder.new_cache() for _ in IDS], [[], []]
    for counts in [(11, 1), (1, 2), (1, 20), (3, 1), (23, 1), (1, 15)]:
        feeds = [
            Feed(ids[cache.length :][:count], cache, count, len(ids) - cache.length - count)
            for ids, cache, count in zip(IDS, caches, counts, strict=True)
        ]
        for own, logits in zip(found, decoder.step(feeds).split(counts), strict=True):
            own.append(logits)
    assert_close(torch.stack([torch.cat(own) for own in found]), expected)
    positions, mask = torch.arange(40).expand(2, -1), torch.ones(2, 40, dtype=torch.bool)
    assert_close(reference.logits(decoder.description, IDS, positions, mask), expected)

    mask[0, :5] = mask[1, 9:12] = False
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = model(IDS, attention_mask=mask, position_ids=positions).logits[mask]
    assert_close(decoder(IDS, positions=positions, mask=mask, keep=None)[mask], expected)
    assert_close(reference.logits(decoder.description, IDS, positions, mask)[mask], expected)


@each_family
def test_a_cache_goes_back_to_where_it_was_saved(family, tmp_path):
    decoder = float_decoder(original(family), tmp_path)
    decoder(IDS[:1, :15], cache := decoder.new_cache())
    cache.save()
    expected = decoder(IDS[:1, 15:], cache, keep=None)
    decoder(IDS[1:].repeat(1, 5), cache)
    assert torch.equal(decoder(IDS[:1, 15:], cache.fork(15), keep=None), expected)
    assert cache.fork(15).nbytes < cache.nbytes
    cache.crop(0)
    assert torch.equal(decoder(IDS[1:], cache), decoder(IDS[1:]))


@each_family
def test_a_loaded_model_generates_natively_and_shares_its_cache(family, tmp_path, native_calls):
    original(family).save_pretrained(tmp_path)
    model, _ = numbakern.load(tmp_path)
    assert which_path(model) == "the native decoder"
    ours, theirs = both_ways(lambda: generated(model))
    assert torch.equal(ours[0], theirs[0])
    assert_close(ours[1], theirs[1])
    assert len(native_calls) == 9
    options = {"max_new_tokens": 9, "do_sample": False, "eos_token_id": None}
    assert torch.equal(*both_ways(lambda: model.generate(IDS[:, :4], **options)))

    with turned_off():
        expected = model(IDS).logits
    cache = model(IDS[:, :11]).past_key_values
    for number, (start, stop) in enumerate(
        [(11, 12), (12, 17), (17, 18), (18, 21), (21, 22), (22, 40)]
    ):
        if number in (2, 3):
            with turned_off():
                logits = model(IDS[:, start:stop], past_key_values=cache).logits
        else:
            assert_close(
                model(IDS[:, start:], past_key_values=copy.deepcopy(cache)).logits,
                expected[:, start:],
            )
            logits = model(IDS[:, start:stop], past_key_values=cache).logits
        assert_close(logits, expected[:, start:stop])
    assert len(native_calls) == 9 + 9 + 9


EXACT = {"activation_dtype": torch.int16}


@pytest.mark.parametrize("family", NEWER_FILES)
def test_a_gguf_file_and_the_folder_that_we_save_from_it(family, tmp_path):
    expected = (model := original(family))(IDS).logits
    path = write(tmp_path / "a.gguf", converted(model))
    assert_close(decoder_of(GGUFFile(path), **EXACT)(IDS, keep=None), expected)
    loaded, _ = numbakern.load(path, **EXACT)
    assert which_path(loaded) == "the native decoder"
    for logits in both_ways(lambda: loaded(IDS).logits):
        assert_close(logits, expected)
    loaded.save_pretrained(tmp_path / "saved")
    assert_close(decoder_of(Folder(tmp_path / "saved"), **EXACT)(IDS, keep=None), expected)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "qwen4_moe_text"])
def test_a_matrix_that_a_file_holds_in_pieces_of_several_types(family, tmp_path):
    def types(name):
        return "Q4_0" if "attn_gate" in name or "k_b" in name or "k_proj" in name else "Q8_0"

    path = write(tmp_path / "a.gguf", converted(original(family)), types)
    expected = reference_model(path)(IDS).logits.double()
    assert worst_error(decoder_of(GGUFFile(path), **EXACT)(IDS, keep=None), expected) < 1e-3
    joined = numbakern.load(path, **EXACT)[0](IDS).logits  # which rounds a copy to eight bits
    assert ((joined - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.02


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("deepseek_v3", "fp8"),
        ("deepseek_v3", "W4A16_32"),
        ("qwen3_next", "fp8"),
        ("phi3", "fp8"),
        ("gemma3_text", "W4A16_32"),
    ],
)
def test_a_folder_that_others_have_quantised(family, scheme, tmp_path):
    expected = publish(original(family), scheme, tmp_path)(IDS).logits.double()
    options = EXACT | {"dtype": torch.float32}
    assert worst_error(decoder_of(Folder(tmp_path), **options)(IDS, keep=None), expected) < 1e-3
    assert which_path(model := numbakern.load(tmp_path, **options)[0]) == "the native decoder"
    assert worst_error(model(IDS).logits, expected) < 1e-3


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "deepseek_v3", "phi3", "lfm2"])
def test_an_adapter_on_fused_and_split_matrices(family, tmp_path):
    path = write(tmp_path / "a.gguf", converted(model := original(family)))
    config = peft.LoraConfig(
        r=4, target_modules=r".*(attn|conv)\.\w*proj\w*", init_lora_weights=False
    )
    (adapted := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "adapter")
    expected, adapter = adapted(IDS).logits, Adapter(tmp_path / "adapter")
    assert_close(decoder_of(GGUFFile(path), adapter, **EXACT)(IDS, keep=None), expected)
    loaded = peft.PeftModel.from_pretrained(numbakern.load(path, **EXACT)[0], tmp_path / "adapter")
    assert which_path(loaded) == "the native decoder"
    assert_close(loaded(IDS).logits, expected)


SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOWERS = {
    "gemma3": SIGLIP | {"image_size": 32, "patch_size": 2},
    "gemma4": SIGLIP | {"num_key_value_heads": 2, "head_dim": 8},
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
}


@pytest.mark.parametrize("kind", TOWERS)
def test_a_model_with_a_vision_tower_loads_as_its_text_model(kind, tmp_path):
    text = original(f"{kind}_text")
    config = AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=TOWERS[kind]
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    expected, (model, _) = rounded(text)(IDS).logits, numbakern.load(tmp_path)
    assert (model.config.model_type, which_path(model)) == (f"{kind}_text", "the native decoder")
    assert_close(model(IDS).logits, expected)
    assert_close(decoder_of(Folder(tmp_path))(IDS, keep=None), expected)


def test_a_sequence_that_grows_long_is_read_again_with_the_long_frequencies(tmp_path):
    decoder, ids = float_decoder(model := original("phi3"), tmp_path), IDS[0].tolist()
    cache = decoder.new_cache()
    for stop in (5, 8, 9, 10, 20, 7, 8, 12):  # it switches after 8
        cache.crop(min(cache.length, stop - 1))
        logits = decoder.step([Feed(ids[cache.length : stop], cache)])
        assert_close(logits, model(IDS[:1, :stop]).logits[:, -1])


def test_keys_that_a_layer_shares_are_passed_over_in_its_files(tmp_path):
    (model := original("gemma4_text")).save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"model.layers.3.self_attn.k_proj.weight": torch.zeros(128, 64)})
    assert_close(decoder_of(Folder(tmp_path))(IDS, keep=None), rounded(model)(IDS).logits)
    (contents := converted(model)).tensors["blk.3.attn_k.weight"] = torch.zeros(128, 64)
    loaded, _ = numbakern.load(write(tmp_path / "a.gguf", contents), **EXACT)
    assert_close(loaded(IDS).logits, model(IDS).logits)


# What the makers' configs have, in the place of what transformers writes.
PUBLISHED = {
    "gemma3_text": {
        "layer_types": None,
        "rope_parameters": None,
        "sliding_window_pattern": 2,
        "rope_theta": 300.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "cache_implementation": "hybrid",
    },
    "gemma4_text+moe": {
        "per_layer_config": None,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
    },
    "deepseek_v3": {
        "rope_parameters": None,
        "rope_theta": 300.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "original_max_position_embeddings": 16,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "beta_fast": 32,
            "beta_slow": 1,
        },
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "ep_size": 1,
        "moe_layer_freq": 1,
    },
    "qwen3_next": {
        "layer_types": None,
        "full_attention_interval": 2,
        "rope_parameters": None,
        "rope_theta": 300.0,
        "use_sliding_window": False,
    },
    "lfm2": {
        "layer_types": None,
        "full_attn_idxs": [1],
        "block_ff_dim": 96,
        "intermediate_size": None,
        "tie_embedding": True,
        "use_pos_enc": True,
        "conv_dim": 64,
    },
    "phi3": {
        "rope_parameters": None,
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "su", "short_factor": [1.5] * 6, "long_factor": [3.0] * 6},
        "sliding_window": 20,
        "attention_bias": False,
    },
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_settings_in_the_form_that_their_makers_publish(family, tmp_path):
    (model := original(family)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config = {
        k: v for k, v in (config | PUBLISHED[family]).items() if v is not None and k[0] != "_"
    }
    (tmp_path / "config.json").write_text(json.dumps(config | {"pad_token_id": None}))
    expected = rounded(type(model).from_pretrained(tmp_path))(IDS).logits
    assert_close(decoder_of(Folder(tmp_path))(IDS, keep=None), expected)
    assert which_path(numbakern.load(tmp_path)[0]) == "the native decoder"
