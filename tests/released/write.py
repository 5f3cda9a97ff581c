"""Store what a user of a release would have on disk, and what that release made of it next.

Run it with the release's package on the path: python tests/released/write.py FOLDER
"""

import copy
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from numbakern import Int8Linear
from numbakern.integrations.transformers import quantize_model
from numbakern.moe import MoEFeedForward
from numbakern.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedSGD

OPTIMIZERS = {
    "plain": (FusedAdam, torch.float32, {"amsgrad": True}),
    "guarded": (FusedAdamW, torch.float32, {"max_grad_norm": 1.0, "skip_nonfinite": True}),
    "split master": (FusedAdamW, torch.bfloat16, {"master_weights": True}),
    "copied master": (FusedAdagrad, torch.float16, {"master_weights": True}),
    "stochastic": (FusedSGD, torch.bfloat16, {"stochastic_rounding": True, "momentum": 0.9}),
    "narrow moments": (FusedAdam, torch.float32, {"state_dtype": torch.bfloat16, "seed": 7}),
}


def optimizers(folder, cases=OPTIMIZERS, shape=(70,)):
    stored, pickled = {}, {}
    for name, (kind, dtype, options) in cases.items():
        param, grads = torch.randn(shape).to(dtype), torch.randn(4, *shape).to(dtype)
        optimizer = kind([param], lr=0.01, **options)
        for step, param.grad in enumerate(grads):
            if step == 2:
                pickled[name] = copy.deepcopy(optimizer)
            optimizer.step()
        stored[name] = {
            "class": kind.__name__,
            "param": pickled[name].param_groups[0]["params"][0],
            "state_dict": pickled[name].state_dict(),
            "next_grads": grads[2:],
            "next_param": param,
            "next_state": optimizer.state[param],
        }
    torch.save(stored, folder / "optimizer-states.pt")
    torch.save(pickled, folder / "optimizer-pickles.pt")


@torch.no_grad()
def layers(folder):
    weights = (torch.randn(shape) / 4 for shape in [(4, 16), (4, 8, 16), (4, 16, 8), (4, 8, 16)])
    dense = Int8Linear.from_float(torch.nn.Linear(16, 16))
    model = torch.nn.Sequential(dense, MoEFeedForward.from_float(*weights, 2))
    x = torch.randn(5, 16)
    torch.save({"state_dict": model.state_dict(), "x": x, "y": model(x)}, folder / "layers.pt")
    torch.save(model, folder / "layer-pickles.pt")


@torch.no_grad()
def checkpoint(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 24, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = AutoConfig.for_model("mixtral", initializer_range=0.3, **sizes, **heads)
    model = quantize_model(AutoModelForCausalLM.from_config(config).eval())
    model.save_pretrained(folder / "checkpoint")
    ids = torch.randint(24, (1, 7))
    torch.save({"ids": ids, "logits": model(ids).logits}, folder / "checkpoint-logits.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    for write in (optimizers, layers, checkpoint):
        write(Path(sys.argv[1]))
