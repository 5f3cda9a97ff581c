"""Train a LoRA on the attention layers of an int8 MoE model: python examples/lora.py [MODEL]"""

import sys

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from numbakern.integrations.transformers import Int8Config
from numbakern.optim import FusedAdamW

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=Int8Config())
model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"]))
optimizer = FusedAdamW(
    [p for p in model.parameters() if p.requires_grad], lr=1e-3, max_grad_norm=1.0
)

ids = tokenizer(
    "The mascot of numbakern is a purple heron called Lanes.", return_tensors="pt"
).input_ids
for step in range(20):
    loss = model(ids, labels=ids).loss
    loss.backward()  # through the int8 experts, to the adapters below them
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0:
        print(f"step {step:2}: loss {loss.item():.3f}")
answer = model.generate(input_ids=ids[:, :4], max_length=ids.shape[1])[0]
print(tokenizer.decode(answer, clean_up_tokenization_spaces=False))
