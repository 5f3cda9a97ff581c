"""Run by `test_converter.py` with llama.cpp's own packages on the path: FOLDER..., to FOLDER.gguf.

The converter takes only tokenizers that it knows, so each folder brings its keys in keys.json.
"""

import json
import sys
import traceback
from pathlib import Path

import gguf
from conversion import get_model_class


def convert(folder):
    def set_vocab(model):
        for key, value in json.loads((folder / "keys.json").read_text()).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
            model.gguf_writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))

    config = json.loads((folder / "config.json").read_text())
    theirs = get_model_class(config["architectures"][0])
    changes = {"set_vocab": set_vocab, "model_arch": theirs.model_arch, "no_mtp": True}
    options = {"model_name": "tiny", "fuse_qkv": "fused" in folder.name}
    options["fuse_gate_up_exps"] = "fused" in folder.name and "glm" not in folder.name
    if "indexer_budget" in config:  # through AutoConfig, the converter would lose the indexer
        options["hparams"] = config
    target, kind = folder.with_name(f"{folder.name}.gguf"), gguf.LlamaFileType.ALL_F32
    type("Converter", (theirs,), changes)(folder, kind, target, **options).write()


for name in sys.argv[1:]:
    try:
        convert(Path(name))
    except Exception:
        Path(name, "error").write_text(traceback.format_exc())
