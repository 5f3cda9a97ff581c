"""Tiny GGUF files of any family and tensor type.

    path = tiny_gguf(tmp_path / "model.gguf", "qwen3_moe", "Q4_K", wide=True)

To make an unusual or a bad file, change what `converted(original(family))` returns, and `write` it.
"""

import copy
import io
import json
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import gguf
import numpy as np
import sentencepiece
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig

import numbakern
from numbakern.integrations.transformers.tokenizers import for_transformers
from numbakern.models.gguf import tokenizer, vocabulary
from numbakern.models.gguf.container import open_container
from synthetic.conversion import ARCHITECTURES, keys_and_tensors
from synthetic.families import NEWER
from synthetic.models import outputs, randomised

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
FAMILIES = [*(name for name in ARCHITECTURES if name not in NEWER), "qwen3_5_moe_text"]
NEWER_FILES = [name for name in NEWER if name.partition("+")[0] in ARCHITECTURES]
VOCABULARY_SIZE = 320
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXTS = [
    "Hello world, this is the text that the tokenizers see.",
    " one leading space",
    "runs   of    spaces \t\ttabs\n\n\nand lines \r\n \n  end   ",
    "a" + " " * 37 + "b",
    "1 22 333 4444 1234567 3.14159 a  1\n\n2 x²½ ١٢٣",
    "I'm sure they'll say IT'S fine, we've DON'T 'd 'Re",
    "camelCase HTTPServer snake_case a/b//c;\n/d == (x)...",
    "你好\uff0c世界。こんにちは 안녕하세요",
    "🙂 👩\u200d👩\u200d👧 🇩🇪 ✅!",
    "cafe\u0301 café n\u0303 Å \u212b नमस्ते สวัสดี Привет",
    "no\u00a0break\u2003space\u200b",
    "",
]


class Contents(NamedTuple):
    metadata: dict
    tensors: dict  # the file's name -> fp32 tensor


def original(family, wide=False, **changes):
    """A random transformers model. With `wide`, every matrix has a multiple of 256 columns."""
    unit = 256 if wide else 32
    hidden = max(unit, 64)
    # These families cannot have heads that are together wider than the model.
    head = hidden // 4 if family.startswith(("granite", "olmoe", "qwen2")) else hidden // 2
    sizes = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": hidden,
        "head_dim": head,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-5,
        "intermediate_size": 3 * unit,
        "moe_intermediate_size": 3 * unit,
        "shared_expert_intermediate_size": unit,
        "num_experts": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": unit // 8,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
        "pad_token_id": None,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    usual = AutoConfig.for_model(family.partition("+")[0])
    values = {name: size for name, size in sizes.items() if name in usual.to_dict()}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    values |= {
        "mistral": {"sliding_window": None},
        "qwen3_moe": {"norm_topk_prob": True, "head_dim": head},
        "granitemoe": {"tie_word_embeddings": True},
        "gpt_oss": {"sliding_window": 5, "rope_parameters": yarn | {"truncate": False}},
    }.get(family, {})
    if "kv_lora_rank" in usual.to_dict():
        values.pop("head_dim", None)
    model = randomised(type(usual)(**copy.deepcopy(values | NEWER.get(family, {}) | changes)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # or a head would forget all at once
                parameter.uniform_(-3, 0)
            elif parameter.dim() == 1:  # so that one norm cannot pass for another
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            elif parameter.shape[1] == 1:  # a convolution
                parameter.normal_(std=0.5)
            else:
                parameter.normal_(std=hidden**-0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "_bias")):
                buffer.add_(torch.randn_like(buffer), alpha=0.2)
    return model


def worst_error(model, expected_model):
    """The relative error of the logits, at the token where it is largest."""
    result, expected = outputs(model), outputs(expected_model)
    return float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@cache
def byte_level_vocabulary(size=VOCABULARY_SIZE):
    """Tokens and merges. They run across words, so that a wrong cut gives other ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    model = json.loads(backend.to_str())["model"]
    return tuple(sorted(model["vocab"], key=model["vocab"].get)), tuple(map(tuple, model["merges"]))


def tokenizer_keys(pre="qwen2", size=VOCABULARY_SIZE):
    tokens, merges = byte_level_vocabulary(size)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def converted(model):
    architecture = ARCHITECTURES[model.config.model_type]
    settings, tensors = keys_and_tensors(model)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    keys = tokenizer_keys("qwen35" if architecture == "qwen35moe" else "qwen2")
    return Contents({"general.architecture": architecture, **metadata, **keys}, tensors)


# Where a block has its fp16 scales, if not only at its start. The second centres the codes.
_SCALES = {
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
}


def _set_scale(blocks, kind, scale):
    if kind.name == "NVFP4":  # four 8-bit floats, whose smallest step is 2**-9
        blocks[:, :4] = np.clip(round(scale * 2**9), 1, 8)
    elif kind.name == "IQ1_M":  # an fp16, spread over the top nibbles of four 16-bit words
        nibbles = (np.float16(scale).view(np.uint16) >> np.arange(0, 16, 4)) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for offset, size in _SCALES.get(kind.name, {0: 1}).items():
            blocks[:, offset : offset + 2] = np.float16([size * scale]).view(np.uint8)


def _encoded(values, kind, random):
    """The values, or random blocks of their spread where `gguf` cannot quantise."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        return _random_blocks(values.shape, values.std(), kind, random)


def _random_blocks(shape, spread, kind, random):
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // block, block_bytes), dtype=np.uint8)
    _set_scale(blocks, kind, 2**-7)
    _set_scale(blocks, kind, 2**-7 * spread / gguf.dequantize(blocks[:64], kind).std())
    return blocks.reshape(*shape[:-1], -1)


def write(path, contents, types="F32", tensors_per_part=0, spreads=None, **options):
    """Returns the file's path, or its first part's.

    `types` is the type of every matrix, or a function from a matrix's name in the file to its type.
    Norms, biases, routers and convolutions stay F32, as in real files. A matrix on the meta device
    becomes random blocks that keep the size of their input, or have their entry in `spreads`.
    """
    metadata, random = dict(contents.metadata), np.random.default_rng(0)
    architecture = metadata.pop("general.architecture")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part, **options)
    writer.data_alignment = metadata.get("general.alignment", writer.data_alignment)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        if type(value) is int and value >= 0:  # llama.cpp wants its counts unsigned
            kind = gguf.GGUFValueType.UINT32 if value < 2**32 else gguf.GGUFValueType.UINT64
        is_wide = type(value) is list and ".ple." in key and "layers" not in key
        writer.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64 if is_wide else None)
    for name, tensor in contents.tensors.items():
        is_small = tensor.dim() == 1 or re.search(r"bias|gate_inp|conv1d|\.conv\.", name)
        type_name = "F32" if is_small else types(name) if callable(types) else types
        kind = gguf.GGMLQuantizationType[type_name]
        if tensor.is_meta:
            spread = (spreads or {}).get(name, tensor.shape[-1] ** -0.5)
            if type_name == "BF16":
                data = _encoded((torch.randn(tensor.shape) * spread).numpy(), kind, random)
            else:
                data = _random_blocks(tensor.shape, spread, kind, random)
        else:
            data = _encoded(tensor.contiguous().numpy(), kind, random)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def tiny_gguf(path, family="llama", types="F32", wide=False, tensors_per_part=0, **changes):
    """`changes` are fields of the family's config."""
    return write(path, converted(original(family, wide, **changes)), types, tensors_per_part)


def read(path):
    return numbakern.load(path)[0]


def own_tokenizer(path):
    """Also of a file that has no model."""
    metadata = open_container(path).metadata
    return tokenizer.read_tokenizer(metadata, vocabulary.read_vocabulary(metadata))


def read_tokenizer(path):
    return for_transformers(own_tokenizer(path))


def reference_model(path):
    """The float model. Its weights have been decoded by the `gguf` package, into a file of F32."""
    file = open_container(path)
    metadata = {
        key: file.metadata.get(key) for key in file.metadata.unread() if "split." not in key
    }
    tensors = {
        name: torch.tensor(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))
        for name, (kind, _, data) in file.tensors.items()
    }
    with TemporaryDirectory() as folder:
        return read(write(Path(folder, "a.gguf"), Contents(metadata, tensors))).dequantize()


def train_sentencepiece(lines, vocab_size):
    """The bytes of a SentencePiece model that is set up like Llama 2's."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=vocab_size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return model.getvalue()
