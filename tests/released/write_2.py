"""As `write.py`, for version 2 of the formats and the optimizers that came with it.

Run it from the release's checkout: python -m tests.released.write_2 FOLDER
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import numbakern
from numbakern import optim
from synthetic.gguf_files import tiny_gguf
from synthetic.models import TOKENS, tiny_model, tiny_tokenizer
from tests.released.write import optimizers
from tests.safetensors_files.publishers import publish

AVERAGED = {"ema_decay": 0.9, "master_weights": True}
OPTIMIZERS = {
    "8-bit": (optim.FusedAdam, torch.bfloat16, {"state_dtype": torch.int8, "seed": 7}),
    "averaged": (optim.FusedLion, torch.bfloat16, AVERAGED),
    "row-wise": (optim.FusedRowwiseAdagrad, torch.bfloat16, {}),
}
SHAPE = (2, 2100)  # large enough for 8-bit state, with rows that end in part of a block
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def from_gguf(folder):
    """Its queries and keys have an order of rows."""
    return tiny_gguf(folder / "model.gguf", "mixtral", "Q4_0", **SIZES)


def from_safetensors(folder):
    """Its scales lie apart from its codes, and its experts from each other."""
    publish(tiny_model("mixtral", num_local_experts=12, **SIZES), "W4A16_32", folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def checkpoint(source, folder):
    with TemporaryDirectory() as scratch:
        model, _ = numbakern.load(source(Path(scratch)), activation_dtype=torch.int16)
        model.save_pretrained(folder / source.__name__)
        torch.save(model(TOKENS[:1, :4]).logits, folder / f"{source.__name__}-logits.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    optimizers(Path(sys.argv[1]), OPTIMIZERS, SHAPE)
    for source in (from_gguf, from_safetensors):
        checkpoint(source, Path(sys.argv[1]))
