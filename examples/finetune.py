"""Fine-tune distilgpt2 on the Python language reference, with torch's AdamW and with ours."""

import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from numbakern.optim import FusedAdamW

NAME, STEPS, LENGTH = "distilbert/distilgpt2", 30, 64

text = "\n".join(topics.values())[: 8 * STEPS * LENGTH]
ids = AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
batches = torch.tensor(ids[: STEPS * LENGTH]).view(STEPS, 1, LENGTH)


def finetune(kind):
    torch.manual_seed(0)  # the same dropout for both
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer, losses, seconds = kind(model.parameters(), lr=1e-4), [], []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, sorted(seconds)[STEPS // 2]


(theirs, their_time), (ours, our_time) = finetune(torch.optim.AdamW), finetune(FusedAdamW)
print("step  torch AdamW  FusedAdamW")
for step in (*range(0, STEPS, 5), STEPS - 1):
    print(f"{step:4}  {theirs[step]:11.5f}  {ours[step]:10.5f}")
print(f"one step: {their_time * 1e3:.0f} ms and {our_time * 1e3:.0f} ms")
