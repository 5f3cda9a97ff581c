"""As `write.py`, for the last release whose int8 layers held buffers, and whose head was a copy.

Run it with the release's package on the path: python tests/released/write_3.py FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from numbakern import Int8Linear, QuantizedWeight
from numbakern.integrations.transformers import quantize_model
from numbakern.moe import MoEFeedForward
from numbakern.moe.experts import Experts
from numbakern.moe.layer import Int8Experts
from numbakern.optim import FusedAdam

SIZES = {"hidden_size": 16, "vocab_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"intermediate_size": 8, "num_local_experts": 4, "num_key_value_heads": 2, "head_dim": 8}


def tied(family, **sizes):
    changes = {"initializer_range": 0.3, "tie_word_embeddings": True}
    config = AutoConfig.for_model(family, **SIZES, **sizes, **changes)
    return quantize_model(AutoModelForCausalLM.from_config(config).eval())


def run(layer, x):
    if not isinstance(layer, Int8Experts):
        return layer(x)
    return layer.weighted_sum(x, torch.tensor([[0, 3]] * len(x)), torch.ones(len(x), 2))


def layers(folder, model):
    shapes = [(4, 16), (4, 8, 16), (4, 16, 8), (4, 8, 16)]
    moe = MoEFeedForward.from_float(*(torch.randn(shape) / 4 for shape in shapes), 2)
    moe.gate = Int8Linear.from_float(moe.gate)
    stacks = (QuantizedWeight("F32", torch.randn(shape) / 4) for shape in shapes[1:])
    biased = model.model.layers[0].mlp.experts.int8
    biased.bias1.normal_()
    found = {
        "linear": Int8Linear.from_float(torch.nn.Linear(16, 16), activation_dtype=torch.int16),
        "moe": moe,
        "head": model.lm_head,
        "conv1d": tied("gpt2").transformer.h[0].attn.c_attn,
        "experts": biased,
        "formats": Int8Experts(Experts(*stacks, None, None, None)),
    }
    x = torch.randn(5, 16)
    stored = {name: (layer, layer.state_dict(), x, run(layer, x)) for name, layer in found.items()}
    torch.save(stored, folder / "layer-pickles.pt")


def trainable(name):
    if name == "layers":
        moe = MoEFeedForward.from_float(torch.randn(2, 4), *torch.randn(3, 2, 4, 4), 2)
        int8 = Int8Linear.from_float(torch.nn.Linear(4, 4))
        return torch.nn.Sequential(int8, moe, torch.nn.Linear(4, 4))
    model = tied("gpt_oss", **EXPERTS)
    if name == "frozen embedding":
        model.get_input_embeddings().requires_grad_(False)
    return model


def optimizers(folder):
    """Each is over all of a model's parameters. Beside it are its first moments by name."""
    stored = {}
    for name in ("layers", "frozen embedding", "trained embedding"):
        model = trainable(name)
        optimizer = FusedAdam(model.named_parameters())
        trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
        for param in trained.values():
            param.grad = torch.randn_like(param)
        optimizer.step()
        moments = {key: optimizer.state[param]["exp_avg"] for key, param in trained.items()}
        stored[name] = optimizer.state_dict(), moments
    torch.save(stored, folder / "optimizer-states.pt")


@torch.no_grad()
def main(folder):
    model, ids = tied("gpt_oss", **EXPERTS), torch.randint(24, (1, 7))
    layers(folder, model)
    model.save_pretrained(folder / "tied")
    stored = {"ids": ids, "logits": model(ids).logits, "state_dict": model.state_dict()}
    torch.save(stored, folder / "tied-logits.pt")
    optimizers(folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    main(Path(sys.argv[1]))
