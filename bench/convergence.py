"""Fine-tune distilgpt2 in float32, in plain bfloat16, and in bfloat16 with each remedy."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import text
from numbakern.optim import FusedAdamW
from numbakern.speedtest.timing import Result

NAME, STEPS, LENGTH, EVERY = "distilbert/distilgpt2", 200, 16, 25
RUNS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "bf16, master weights": (torch.bfloat16, {"master_weights": True}),
    "bf16, stochastic rounding": (torch.bfloat16, {"stochastic_rounding": True}),
}


def curves():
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
