"""Build MoEFeedForward from a real Granite layer, and feed it that model's hidden states."""

import timeit
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from numbakern.moe import MoEFeedForward, reference

NAME, LAYER = "ibm-granite/granite-3.1-1b-a400m-instruct", 12

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=LAYER + 1)
theirs, inputs = model.model.layers[LAYER].block_sparse_moe, []
hook = theirs.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
model.model(
    AutoTokenizer.from_pretrained(NAME)(topics["class"], return_tensors="pt").input_ids[:, :256]
)
hook.remove()
(x,) = inputs

w1, w3 = theirs.experts.gate_up_proj.chunk(2, dim=1)
ours = MoEFeedForward.from_float(
    theirs.router.weight, w1, theirs.experts.down_proj, w3, model.config.num_experts_per_tok
)

for tokens in (1, 256):
    part = x[:, :tokens]
    times = [
        min(timeit.repeat(lambda f=f, part=part: f(part), number=1, repeat=7))
        for f in (theirs, ours)
    ]
    print(f"{tokens:3} tokens: transformers {times[0] * 1e3:.1f} ms, ours {times[1] * 1e3:.1f} ms")

for label, expected in (
    ("the float64 formula", reference.experts(x[0], *ours.route(x[0]), ours.cond_ffn.tensors())),
    ("the unquantised layer", theirs.float()(x.float())[0]),
):
    errors = (ours(x)[0] - expected).norm(dim=-1) / expected.norm(dim=-1)
    print(
        f"error per token against {label}: median {errors.median():.1e}, worst {errors.max():.1e}"
    )
