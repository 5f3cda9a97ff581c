"""Training a LoRA adapter on a quantised model, as `numbakern finetune` does.

    a file or a data set ─ rows ─ examples ─ training, with its loss ─ a folder

`rows`, `forms` and `examples` import neither transformers nor PEFT, so `export` uses them too.
"""
