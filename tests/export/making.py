"""Tiny models and adapters to export, and the logits of what comes out."""

from functools import cache
from pathlib import Path

import peft
import torch

from numbakern.cli import main
from numbakern.export.comparing import exact_decoder
from numbakern.finetuning.trainer import lora_config
from numbakern.integrations.transformers.tokenizers import for_transformers
from numbakern.models.adapter import open_adapter
from numbakern.models.checkpoint import GGUFFile
from numbakern.models.gguf.container import open_container
from numbakern.models.gguf.metadata import Metadata
from numbakern.models.gguf.tokenizer import read_tokenizer
from numbakern.models.gguf.vocabulary import read_vocabulary
from synthetic.families import NEWER
from synthetic.gguf_files import FAMILIES as OLDER
from synthetic.gguf_files import tokenizer_keys

FAMILIES = sorted({*OLDER, *NEWER} - {"qwen4_text"})  # which GGUF has no form for
# These have a tensor that llama.cpp's adapter files do not work on.
MERGED_ONLY = {"deepseek_v3": "attn_q_a", "glm4_moe_lite": "attn_q_a"}
MERGED_ONLY["gemma4_text+moe"] = "ffn_down_exps"
IDS = torch.randint(3, 160, (1, 20), generator=torch.Generator().manual_seed(0))


def tokenizer_of(keys):
    metadata = Metadata(Path("keys"), {"general.architecture": "llama"} | keys)
    return read_tokenizer(metadata, read_vocabulary(metadata))


@cache
def _usual_tokenizer():
    return for_transformers(tokenizer_of(tokenizer_keys()))


def saved(model, folder):
    model.save_pretrained(folder)
    _usual_tokenizer().save_pretrained(folder)
    return folder


def adapted(model, folder, *more, **options):
    """With a random adapter where `finetune` puts one, and on `more`. It is saved in `folder`."""
    config = lora_config(model, rank=2, alpha=1)
    config.target_modules |= {*more}
    vars(config).update({"init_lora_weights": False} | options)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def export(source, out, *flags):
    assert main(["export", *map(str, (source, out, *flags)), "--no-compare"]) == 0
    return out


def refusal(capsys, *arguments):
    """The message of a run that must fail."""
    capsys.readouterr()
    assert main(["export", *map(str, arguments)]) == 1
    return capsys.readouterr().err


def logits(path, adapter=None):
    file = GGUFFile(path)
    return exact_decoder(file, adapter and open_adapter(str(adapter), file.config, {}))(
        IDS, keep=None
    )


@torch.no_grad()
def expected(model):
    return model(input_ids=IDS).logits


def error(result, wanted):
    return float(((result - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())


def tensors(path):
    return open_container(path).tensors


def types(path):
    return {name: stored.type for name, stored in tensors(path).items()}
