"""One model's experts over several ranks. MODEL is a folder made by `numbakern quantize`.

torchrun --standalone --nproc-per-node 2 examples/sharded_inference.py MODEL
"""

import sys

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import numbakern.integrations.transformers  # noqa: F401 (teaches transformers the format)
from numbakern.moe import shard_experts

dist.init_process_group("gloo")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = shard_experts(AutoModelForCausalLM.from_pretrained(sys.argv[1]))

# Every rank must see the same tokens, so decode greedily, or seed all ranks alike.
inputs = tokenizer("A mixture of experts is", return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=24, do_sample=False)
if dist.get_rank() == 0:
    print(tokenizer.decode(output[0]))
dist.destroy_process_group()
