"""Fine-tune distilgpt2 in float32, in bfloat16 with and without each remedy, and on 8-bit state."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import text
from numbakern.optim import FusedAdamW
from numbakern.optim.state.codecs import as_floats
from numbakern.speedtest.timing import Result

NAME, STEPS, LENGTH, EVERY = "distilbert/distilgpt2", 200, 16, 25
RUNS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "bf16, master weights": (torch.bfloat16, {"master_weights": True}),
    "bf16, stochastic rounding": (torch.bfloat16, {"stochastic_rounding": True}),
    "fp32, 8-bit state": (torch.float32, {"state_dtype": torch.int8}),
}


def decay():
    """A second moment whose gradients have stopped, beside one in each block whose have not."""
    param = torch.zeros(1000, 256)
    param.grad = torch.randn_like(param)
    optimizers = {
        name: FusedAdamW([param], **RUNS[name][1]) for name in ("fp32", "fp32, 8-bit state")
    }
    for step in range(1, 3001):
        for name, optimizer in optimizers.items():
            optimizer.step()
            if step in (1, 300, 1000, 3000):
                moment = as_floats(optimizer.state[param], "exp_avg_sq")[:, 1:].mean().item()
                yield Result("Idle second moment", f"step {step}", step, name, value=moment)
        param.grad[:, 1:] = 0


def curves():
    yield from decay()
    rows = text.tokens(AutoTokenizer.from_pretrained(NAME), STEPS + 24, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    training, held_out = rows[:STEPS], rows[STEPS:]
    for name, (dtype, options) in RUNS.items():
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(
            dtype
        )  # no dropout
        model.get_input_embeddings().requires_grad_(False)
        optimizer = FusedAdamW(model.parameters(), lr=2e-5, **options)
        for step in range(STEPS + 1):
            if step % EVERY == 0:
                with torch.no_grad():
                    loss = model(held_out, labels=held_out).loss.item()
                yield Result("Held-out loss", f"step {step}", step, name, value=loss)
            if step < STEPS:
                model(training[[step]], labels=training[[step]]).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
