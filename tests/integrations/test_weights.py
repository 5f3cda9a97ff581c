"""However a model came in, each quantised weight is one parameter, which is tied and counted."""

import copy
import gc
import pickle
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from gguf import GGUFReader
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import numbakern
from numbakern import Int8Linear, QuantizedWeight
from numbakern.integrations.transformers import Int8Config, quantize_model, which_path
from synthetic.gguf_files import original, tiny_gguf
from synthetic.models import TOKENS
from tests.finetuning.pairs import FORMS, error, logits, pair
from tests.safetensors_files.publishers import publish

pytestmark = pytest.mark.filterwarnings("ignore")
load = AutoModelForCausalLM.from_pretrained


def saved(model, folder):
    model.save_pretrained(folder := folder / "saved")
    return folder


def int8(family="mixtral", **changes):
    return quantize_model(original(family, **{"tie_word_embeddings": True} | changes))


def floats(folder):
    return saved(original("mixtral", tie_word_embeddings=True), folder)


def gguf(folder):
    file = tiny_gguf(folder / "a.gguf", "mixtral", "Q4_0", tie_word_embeddings=True)
    return numbakern.load(file)[0]


def published(folder):
    publish(original("mixtral", tie_word_embeddings=True), "W4A16_32", folder)
    return numbakern.load(folder)[0]


def from_a_state_dict(_):
    model = int8()
    return type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())


def filled(assign):
    model = int8()
    model.lm_head.codes.zero_()
    model.load_state_dict(int8().state_dict(), assign=assign)
    return model


WAYS_IN = {
    "quantize_model": lambda _: int8(),
    "Int8Config": lambda folder: load(floats(folder), quantization_config=Int8Config()),
    "a float folder": lambda folder: numbakern.load(floats(folder))[0],
    "gguf": gguf,
    "safetensors": published,
    "version 1": lambda folder: numbakern.load(saved(int8(), folder))[0],
    "version 1, from_pretrained": lambda folder: load(saved(int8(), folder)),
    "version 2": lambda folder: numbakern.load(saved(gguf(folder), folder))[0],
    "version 2, from_pretrained": lambda folder: load(saved(gguf(folder), folder)),
    "a state dict": from_a_state_dict,
    "load_state_dict": lambda _: filled(assign=False),
    "load_state_dict, assigned": lambda _: filled(assign=True),
    "deepcopy": lambda _: copy.deepcopy(int8()),
    "pickle": lambda _: pickle.loads(pickle.dumps(int8())),
    "cast": lambda _: nn.Module.float(nn.Module.bfloat16(int8())),
    "unloaded": lambda _: peft.get_peft_model(int8(), lora("lm_head")).unload(),
    "merged": lambda _: peft.get_peft_model(int8(), lora("q_proj")).merge_and_unload(),
}


def lora(target):
    return peft.LoraConfig(target_modules=[target], init_lora_weights=False)


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def last_loss(model, end):
    optimizer = torch.optim.Adam(
        end(model.requires_grad_(False)).requires_grad_().parameters(), 0.02
    )
    for _ in range(20):
        optimizer.zero_grad()
        (loss := model(TOKENS, labels=TOKENS).loss).backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_tied_head_stays_tied_and_trains_from_either_end(way, tmp_path):
    model = WAYS_IN[way](tmp_path)
    assert is_tied(model)
    assert which_path(model) == "the native decoder"
    twin, other = copy.deepcopy(model).dequantize(), copy.deepcopy(model)
    assert is_tied(twin)
    expected = last_loss(twin, lambda m: m.get_input_embeddings())
    # Were the head left behind, the loss would stay above 1.
    assert expected < 0.2
    for one, end in ((model, lambda m: m.model.embed_tokens), (other, lambda m: m.lm_head)):
        assert last_loss(one, end) == pytest.approx(expected, abs=0.02)
        assert is_tied(one)
    model.save_pretrained(tmp_path / "trained")
    for again in (load(tmp_path / "trained"), numbakern.load(tmp_path / "trained")[0]):
        assert is_tied(again)
        assert torch.equal(again.lm_head.weight, model.lm_head.weight)


def test_training_a_tied_embedding_reaches_the_float_models_loss():
    for model in (int8("llama"), original("llama", tie_word_embeddings=True)):
        assert last_loss(model, lambda m: m.model.embed_tokens) == pytest.approx(0.03, abs=0.005)


@pytest.mark.parametrize("way", WAYS_IN)
def test_the_footprint_is_the_bytes_that_a_model_holds(way, tmp_path):
    model, held = WAYS_IN[way](tmp_path), {}
    for tensor in (*model.state_dict(keep_vars=True).values(), *model.buffers()):
        for part in tensor.parts().values() if isinstance(tensor, QuantizedWeight) else [tensor]:
            held[part.data_ptr()] = part.nbytes
    assert model.get_memory_footprint() == sum(held.values())
    assert type(model.get_memory_footprint()) is int
    assert model.num_parameters() == copy.deepcopy(model).dequantize().num_parameters()
    assert all(buffer.is_floating_point() and buffer.dim() == 1 for buffer in model.buffers())


@pytest.mark.parametrize("types", ["Q4_0", "Q8_0", "MXFP4", "F16"])
def test_the_footprint_of_a_gguf_model_is_that_of_its_file(types, tmp_path):
    file = tiny_gguf(tmp_path / "a.gguf", "granitemoe", types)
    tensors = sum(tensor.n_bytes for tensor in GGUFReader(file).tensors)
    assert numbakern.load(file)[0].get_memory_footprint() == pytest.approx(tensors, rel=0.03)


def test_there_is_one_class_of_int8_linear_layer():
    layer = int8().model.layers[0].self_attn.q_proj
    assert type(layer) is Int8Linear
    assert list(layer.state_dict()) == ["codes", "scales"]
    assert torch.equal(layer.weight.dequantize(), layer.codes * layer.scales[:, None])


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.model])
def test_the_state_dict_of_an_int8_model_has_plain_tensors(part):
    model = int8()
    state = part(model).state_dict()
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    part(model).load_state_dict(state)
    assert is_tied(model)
    assert isinstance(model.lm_head.weight, QuantizedWeight)


def test_version_1_has_the_heads_codes_and_a_float_embedding(tmp_path):
    model = int8()
    tensors = load_file(saved(model, tmp_path) / "model.safetensors")
    assert torch.equal(tensors["lm_head.codes"], model.lm_head.codes)
    assert torch.equal(tensors["model.embed_tokens.weight"], model.lm_head.weight.dequantize())
    assert load(tmp_path / "saved").get_memory_footprint() == model.get_memory_footprint()


@pytest.mark.parametrize("end", ["lm_head", "embed_tokens"])
def test_either_end_can_keep_both_in_float(end):
    model = original("llama", tie_word_embeddings=True)
    quantize_model(model, modules_to_not_convert=[end])
    assert is_tied(model)
    assert type(model.lm_head.weight) is nn.Parameter


def test_ends_that_a_state_dict_holds_apart_stay_apart(tmp_path):
    model, state = int8(), int8().state_dict()
    state["model.embed_tokens.weight"] = rows = torch.randn(model.lm_head.weight.shape)
    model.load_state_dict(state)
    for one in (model, load(saved(model, tmp_path)), numbakern.load(tmp_path / "saved")[0]):
        one.tie_weights()
        assert torch.equal(one.model.embed_tokens.weight, rows)
        assert torch.equal(one.lm_head.codes, state["lm_head.codes"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("end", ["lm_head", "model.embed_tokens"])
def test_an_end_that_was_trained_apart_is_loaded_apart(end, form, tmp_path):
    model, fresh = (pair(form, tmp_path, tie_word_embeddings=True)[0] for _ in range(2))
    model.get_submodule(end).weight = nn.Parameter(torch.randn(model.lm_head.weight.shape))
    fresh.load_state_dict(model.state_dict())
    fresh.tie_weights()
    for one in (fresh, load(saved(fresh, tmp_path))):
        assert torch.equal(logits(one), logits(model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_tied_model_holds_no_float_rows_in_another_dtype(dtype, tmp_path):
    model = quantize_model(original("llama", tie_word_embeddings=True).bfloat16())
    again = load(saved(model, tmp_path), dtype=dtype)
    assert is_tied(again)
    assert again.lm_head.weight.nbytes == model.lm_head.codes.nbytes + model.lm_head.scales.nbytes


def test_every_holder_of_a_shared_weight_follows(tmp_path):
    config = transformers.T5Config(
        vocab_size=160, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4
    )
    model = quantize_model(transformers.T5ForConditionalGeneration(config).eval())
    again = type(model).from_pretrained(saved(model, tmp_path))
    for one in (model, again):
        ends = one.shared, one.encoder.embed_tokens, one.decoder.embed_tokens
        assert all(end.weight is one.lm_head.weight for end in ends)
    assert torch.equal(*(logits(one, decoder_input_ids=TOKENS) for one in (model, again)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_tied_at_first", [False, True])
def test_only_a_new_size_of_vocabulary_makes_the_ends_float(form, is_tied_at_first, tmp_path):
    model = pair(form, tmp_path, tie_word_embeddings=is_tied_at_first)[0]
    size, before = model.config.vocab_size, logits(model)
    model.resize_token_embeddings(size)
    model.resize_token_embeddings(size - 1, pad_to_multiple_of=size)
    assert isinstance(model.lm_head.weight, QuantizedWeight)
    assert torch.equal(logits(model), before)
    adapted = peft.get_peft_model(copy.deepcopy(model), lora("q_proj"))
    adapted.save_pretrained(tmp_path / "adapter")
    assert all("lora_" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    model.resize_token_embeddings(size + 8)
    assert is_tied(model) == is_tied_at_first
    assert error(logits(model)[..., :size], before) < 5e-4


@pytest.mark.parametrize("form", FORMS)
def test_a_list_of_parameters_from_before_unfreezing_trains_the_experts(form, tmp_path):
    block = pair(form, tmp_path, "gpt_oss")[0].model.layers[0].mlp
    params = list(block.parameters())
    for param in params:
        param.requires_grad = True
    assert {*block.parameters()} == {param for param in params if type(param) is nn.Parameter} - {
        params[-1]
    }
    assert all(param.requires_grad for param in block.parameters())


def test_the_experts_biases_say_that_they_stay_frozen():
    model = int8("gpt_oss")
    for name, param in model.named_parameters():
        param.requires_grad = "bias" in name
    with pytest.warns(UserWarning, match="biases of quantised experts stay frozen"):
        model(TOKENS, labels=TOKENS).loss.backward()
    assert all(param.grad is not None for param in model.parameters() if param.requires_grad)


def test_weights_are_freed_with_their_model():
    model = int8()
    codes = weakref.ref(model.model.layers[0].mlp.experts.int8.w1.codes0)
    gc.disable()
    try:
        del model
        assert codes() is None
    finally:
        gc.enable()


def test_torch_and_the_counting_methods_are_left_as_they_are():
    counting = (
        transformers.PreTrainedModel.num_parameters,
        peft.PeftModel.get_nb_trainable_parameters,
    )
    for method in (nn.Module.requires_grad_, *counting):
        assert "numbakern" not in method.__code__.co_filename.rpartition("site-packages")[2]


def test_accelerate_sets_float_tensors_and_is_refused_int8_ones():
    place = accelerate.utils.set_module_tensor_to_device
    layer, head = nn.Linear(2, 2), int8().lm_head
    place(layer, tensor_name="bias", device="cpu", value=torch.ones(2))
    place(layer, "weight", "cpu", torch.ones(2, 2), torch.float64)
    assert (layer.bias.tolist(), layer.weight.dtype) == ([1, 1], torch.float64)
    with pytest.raises(ValueError, match="named scales"):
        place(head, "scales", "cpu", torch.zeros_like(head.scales))
    with pytest.raises(TypeError, match="in the place of a quantised weight"):
        place(head, "weight", "cpu", head.codes)
