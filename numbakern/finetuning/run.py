"""A whole run: checking the rows, training from where the last one stopped, and the losses."""

import warnings
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import SFTConfig  # type: ignore[attr-defined]

from ..engine.opening import positions_of
from ..integrations.transformers import fuse_trainer
from ..integrations.transformers.tokenizers import Theirs
from .examples import Encoder, Example, encode_rows
from .folder import RunFolder
from .loss import check_head
from .progress import Progress
from .recipe import MAX_TOKENS, Recipe, digest_of_model, digest_of_rows, split
from .rows import Row
from .trainer import Trainer, lora_config, pad

# Adam's moments in bf16 save a quarter of the adapter's memory, most of which is on the experts.
STATE_DTYPE = torch.bfloat16


def _examples(
    model: Any, tokenizer: Any, rows: list[Row], held_out: list[Row], recipe: Recipe
) -> tuple[list[Example], list[Example]]:
    context = positions_of(model.config.get_text_config())
    limit = recipe.max_tokens or min(MAX_TOKENS, context or MAX_TOKENS)
    if context and limit > context:
        raise ValueError(f"--max-tokens is {limit}, but the model's context is {context}; lower it")
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    encoder = Encoder(Theirs(tokenizer), ends, recipe.raw, recipe.loss == "all")
    encoded = encode_rows(rows, encoder, limit, recipe.too_long)
    if not held_out:
        return split(encoded, recipe)
    others = encode_rows(held_out, encoder, limit, recipe.too_long)
    seen = {tuple(row[-1].ids) for row in encoded}
    if count := sum(tuple(row[-1].ids) in seen for row in others):
        warnings.warn(f"{count} held-out rows are in DATA too, and flatter the loss", stacklevel=1)
    return [e for row in encoded for e in row], [e for row in others for e in row]


def _trainer(
    model: Any, tokenizer: Any, examples: list[Example], recipe: Recipe, folder: RunFolder
) -> Trainer:
    steps = recipe.steps or recipe.epochs * len(examples) / recipe.batch_size
    arguments = SFTConfig(
        str(folder.work),
        use_cpu=True,
        bf16=False,
        seed=recipe.seed,
        learning_rate=recipe.learning_rate,
        warmup_steps=int(0.03 * steps),  # the first has a rate of 0, so a short run has none
        per_device_train_batch_size=recipe.batch_size,
        num_train_epochs=recipe.epochs,
        max_steps=recipe.steps or -1,
        dataset_kwargs={"skip_prepare_dataset": True},
        dataloader_pin_memory=False,
        save_strategy="no",  # `Progress` says when
        save_total_limit=1,
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
    )
    ids, labels = zip(*examples, strict=True)
    trainer = Trainer(
        model,
        arguments,
        data_collator=pad,
        train_dataset=Dataset.from_dict({"input_ids": ids, "labels": labels}),
        processing_class=tokenizer,
        peft_config=lora_config(model, recipe.rank, recipe.alpha or 2 * recipe.rank),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.processing_class = None  # or it would be saved each time, and change the model's config
    return fuse_trainer(trainer, state_dtype=STATE_DTYPE)


def _train(trainer: Trainer, folder: RunFolder, minutes: float) -> None:
    if checkpoint := folder.last_checkpoint():
        folder.publish(checkpoint)  # a kill may have come between the two
        print(f"going on after step {checkpoint.step} of {checkpoint.steps}", flush=True)
        if checkpoint.step == checkpoint.steps:  # the Trainer would take one more
            trainer.model.load_adapter(checkpoint.path, "default")
            return
    trainer.add_callback(progress := Progress(folder, minutes))
    with progress.watching():
        trainer.train(checkpoint and str(checkpoint.path))


def _report(when: str, trainer: Trainer, held_out: list[Example], folder: RunFolder) -> None:
    if (key := f"loss_{when}") not in folder.record:
        folder.note(**{key: trainer.mean_loss(held_out) if held_out else None})
    if held_out:
        print(f"held-out loss {when}: {folder.record[key]:.4f}", flush=True)


def finetune(
    model: Any,
    tokenizer: Any,
    rows: list[Row],
    held_out_rows: list[Row],
    recipe: Recipe,
    folder: RunFolder,
    minutes: float,
) -> None:
    """It saves every so many `minutes`. Nothing is written until every row is known to be good."""
    examples, held_out = _examples(model, tokenizer, rows, held_out_rows, recipe)
    check_head(model, torch.tensor([examples[0].ids[:4]]))
    inputs = {"MODEL": digest_of_model(model), "DATA": digest_of_rows(rows)}
    inputs["held-out file"] = digest_of_rows(held_out_rows)
    with folder.held(recipe.as_flags() | inputs):
        trainer = _trainer(model, tokenizer, examples, recipe, folder)
        tokens = sum(len(example.ids) for example in examples)
        print(
            f"training {trainer.get_num_trainable_parameters():,} parameters on {len(examples):,} "
            f"examples of {tokens:,} tokens, with {len(held_out) or 'none'} held out",
            flush=True,
        )
        _report("before", trainer, held_out, folder)
        if "loss_after" in folder.record:
            print("this run has finished already")
        else:
            _train(trainer, folder, minutes)
        _report("after", trainer, held_out, folder)
