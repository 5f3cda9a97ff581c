"""LoRA of rank 8 on Granite's attention and experts, beside PEFT on the float model."""

import subprocess
import sys
from functools import partial

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import numbakern
from bench import decoding, llama, text
from numbakern.finetuning.loss import summed_loss
from numbakern.finetuning.run import STATE_DTYPE
from numbakern.optim import FusedAdamW
from numbakern.runtime.allocator import give_back_freed_memory
from numbakern.runtime.machine import process_bytes
from numbakern.speedtest.models import generating
from numbakern.speedtest.timing import OURS, Contender, Result, Skip, race

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, STEPS, HELD_OUT = 512, 100, 8
INT8, Q4_K_M, BF16 = f"{OURS}, int8", f"{OURS}, Q4_K_M", "PEFT bf16"
FP32 = "PEFT fp32"
MODELS = {
    INT8: lambda: numbakern.load(NAME, dtype=torch.float32)[0],  # as `numbakern finetune` does
    Q4_K_M: lambda: numbakern.load(llama.granite("Q4_K_M"))[0],
    BF16: lambda: AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16),
    FP32: lambda: AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
}


def adapted(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=8,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        **options,
    )
    return peft.get_peft_model(model, config)


def _rows(count):
    return text.tokens(AutoTokenizer.from_pretrained(NAME), count, TOKENS)[:, None]


def _stepper(name, model):
    """Each side has its own fused AdamW. Ours has `numbakern finetune`'s loss and state."""
    params = [param for param in model.train().parameters() if param.requires_grad]
    if is_ours := name.startswith(OURS):
        optimizer = FusedAdamW(params, lr=2e-4, state_dtype=STATE_DTYPE)
    else:
        optimizer = torch.optim.AdamW(params, lr=2e-4, fused=True)

    def step(ids):
        if is_ours:
            (summed_loss(model.get_base_model(), ids, ids) / ids[:, 1:].numel()).backward()
        else:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _training(name, rows):
    if name == BF16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        raise Skip("this CPU emulates bf16, whose backward pass is then 100 times slower")
    step = _stepper(name, adapted(MODELS[name]()))
    return Contender(lambda turn: step(rows[turn % len(rows)]))


def _print_peak(name):
    if name.startswith(OURS):
        give_back_freed_memory()
    (model := adapted(MODELS[name]())).gradient_checkpointing_enable()
    step = _stepper(name, model)
    for ids in _rows(2):
        step(ids)
    print(process_bytes("VmHWM") / 1e9)


def speed_and_memory():
    suite, rows = "Fine-tuning Granite", _rows(8)
    entrants = {name: partial(_training, name, rows) for name in MODELS}
    yield from (results := race(suite, f"a step of {TOKENS} tokens", TOKENS, entrants, 15))
    for name in (r.contender for r in results if r.seconds):  # with mapped weights
        code = f"import bench.finetuning as f; f._print_peak({name!r})"
        peak = float(subprocess.check_output([sys.executable, "-c", code]).split()[-1])
        yield Result(f"{suite}, peak memory, GB", "with checkpointing", TOKENS, name, value=peak)


@torch.no_grad()
def unmerged():
    for name in (INT8, Q4_K_M):
        models = {
            f"{OURS}, with the adapter": adapted(MODELS[name](), init_lora_weights=False).eval(),
            OURS: MODELS[name](),
        }
        entrants = {
            key: partial(generating, model, [[5]], decoding.NEW_TOKENS)
            for key, model in models.items()
        }
        case = name.removeprefix(f"{OURS}, ")
        yield from race("Granite with an adapter, tokens/s", case, decoding.NEW_TOKENS, entrants, 5)


def quality():
    rows = _rows(STEPS + HELD_OUT)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    seen, unseen = rows[order].split(STEPS)

    @torch.no_grad()
    def held_out(model):
        losses = [model.eval()(input_ids=ids, labels=ids).loss for ids in unseen]
        return float(torch.stack(losses).mean())

    for name in (INT8, BF16):
        found = {"before": held_out(model := adapted(MODELS[name]()))}
        step = _stepper(name, model)
        for ids in seen:
            step(ids)
        found[f"after {STEPS} steps"] = held_out(model)
        for case, loss in found.items():
            yield Result("Fine-tuning Granite, held-out loss", case, TOKENS, name, value=loss)
