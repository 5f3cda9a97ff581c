"""Both kernels beside torch: train with FusedAdam, and run a layer of Mixtral's size in int8."""

import time
from statistics import median

import torch

from numbakern.optim import FusedAdam
from numbakern.speedtest import report, suites

STEPS, WIDTH = 60, 1024


def train(kind, **options):
    """8M parameters learn a random linear map. Returns the losses, and the time of a step."""
    torch.manual_seed(0)
    blocks = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)) for _ in range(8)]
    model = torch.nn.Sequential(*(layer for block in blocks for layer in block))
    x = torch.randn(32, WIDTH)
    target = x @ torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    optimizer, losses, seconds = kind(model.parameters(), lr=1e-4, **options), [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), target)
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return losses, median(seconds)


print("Training. The first run compiles the kernels, which takes some seconds.", flush=True)
runs = {
    "FusedAdam": train(FusedAdam),
    "torch Adam, fused": train(torch.optim.Adam, fused=True),
    "torch Adam": train(torch.optim.Adam),
}
for name, (losses, seconds) in runs.items():
    figures = f"{report.duration(seconds):>9} a step {seconds / runs['FusedAdam'][1]:5.2f}x"
    print(f"  {name:<18} loss {losses[0]:.4f} -> {losses[-1]:.4f} {figures}")

print("\nMoEFeedForward(4096, 14336, 8, 2), beside a loop over experts in torch.", flush=True)
for race in suites.layer_races("Mixtral", (1, 16), seconds=1):
    print(report.table(race()), flush=True)
print("\nA ratio is that time over ours. For the memory's limit, it is the share that we reach.")
