"""A quantised model beside the float model that has the same weights."""

import torch

import numbakern
from numbakern.integrations.transformers import quantize_model
from synthetic.gguf_files import original, reference_model, tiny_gguf
from synthetic.models import TOKENS, rounded, tiny_model

FORMS = ("int8", "gguf")


def pair(form, folder, family="llama", **changes):
    """The GGUF file is Q8_0 with 16-bit activations, so that both agree to about 1e-4."""
    if form == "int8":
        model = tiny_model(family) if family == "gpt2" else original(family, **changes)
        twin = rounded(model)
        return quantize_model(model), twin
    if not (path := folder / "model.gguf").exists():
        tiny_gguf(path, family, "Q8_0", **changes)
    return numbakern.load(path, activation_dtype=torch.int16)[0], reference_model(path)


def trainable(model):
    return {name: param.shape for name, param in model.named_parameters() if param.requires_grad}


def losses(model, steps=3, **inputs):
    """Of some steps of SGD, each of which moves the weights by the same length."""
    torch.manual_seed(0)
    params, found = [param for param in model.parameters() if param.requires_grad], []
    optimizer = torch.optim.SGD(params, lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**{"input_ids": TOKENS, "labels": TOKENS} | inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        found.append(loss.item())
    return found


@torch.no_grad()
def logits(model, **inputs):
    return model(input_ids=TOKENS, **inputs).logits


def error(result, expected):
    return float((result - expected).norm() / expected.norm())
