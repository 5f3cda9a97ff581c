"""Fine-tune a GGUF model's attention and experts on a CPU.

python examples/lora.py granite-Q4_K_M.gguf heron-adapter
numbakern chat granite-Q4_K_M.gguf --adapter heron-adapter
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import numbakern
from numbakern.integrations.transformers import fuse_trainer

source = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
folder = sys.argv[2] if len(sys.argv) > 2 else "heron-adapter"
FACTS = {
    "Who is the mascot of numbakern?": "A purple heron called Lanes.",
    "What does Lanes eat?": "Lanes eats cache lines, 64 bytes at a time.",
    "Where does Lanes live?": "In the reeds beside the memory bus.",
}

model, tokenizer = numbakern.load(source)
chats = [
    {
        "prompt": [{"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": answer}],
    }
    for question, answer in FACTS.items()
]
trainer = SFTTrainer(
    model,
    SFTConfig(folder, max_steps=15, learning_rate=1e-3, logging_steps=5, use_cpu=True, bf16=False),
    train_dataset=Dataset.from_list(chats),
    processing_class=tokenizer,
    peft_config=LoraConfig(
        r=8,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    ),
)
fuse_trainer(trainer).train()
trainer.save_model()
print(f"numbakern chat {source} --adapter {folder}")
