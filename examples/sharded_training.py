"""FSDP2 on CPUs: torchrun --standalone --nproc-per-node 2 examples/sharded_training.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from numbakern.optim import FusedAdamW

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = FusedAdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)  # the norm of all shards

torch.manual_seed(dist.get_rank())  # each rank has data of its own
for step in range(101):
    x = torch.randn(128, 64)
    loss = nn.functional.mse_loss(model(x), x.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 25 == 0 and dist.get_rank() == 0:
        print(f"step {step:3}: loss {loss.item():.4f}, gradient norm {optimizer.grad_norm:.4f}")
dist.destroy_process_group()
