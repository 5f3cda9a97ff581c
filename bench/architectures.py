"""Every MoE architecture in transformers, tiny and random: does it match, or is it refused?

    python -m bench.architectures [MODEL_TYPE ...]

Each is quantised while loading and in memory, saved and loaded again. Its worst token must be
within 1e-4 of the float model with the same rounded weights and the same routing. docs/models.md
sums up the output.
"""

import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from numbakern.integrations.transformers import Int8Config, quantize_model
from synthetic.models import distance, outputs, randomised, rounded, tiny_config

MAX_PARAMETERS = 100e6
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What some architectures need, beyond the usual small sizes, to be consistent.
CHANGES = {
    "bailing_hybrid": {"n_group": 2, "num_local_experts": 16},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"]},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [40, 24],
        "rope_parameters": ROPE | {"mrope_section": [3, 3, 2]},
    },
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {
        "rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    },
    "glm5_next": {"qk_rope_head_dim": 0},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
    },
    "hy_v4_vl": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "unlimited_ocr": {"mlp_layer_types": ["dense", "sparse"]},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_model_types() -> list[str]:
    folder, found = Path(transformers.__file__).parent / "models", {}
    for model_type in CONFIG_MAPPING_NAMES:
        name = model_type_to_module_name(model_type)
        source = "".join(path.read_text() for path in (folder / name).glob("modeling_*.py"))
        if re.search(r"^class \w*(Experts|SparseMLP|ExpertGLU)\(", source, re.MULTILINE):
            found.setdefault(name, model_type)
            if model_type.replace("-", "_") == name:
                found[name] = model_type
    return sorted(name.replace("inkling_audio", "inkling_text") for name in found.values())


def build(model_type: str) -> torch.nn.Module:
    """The smallest model that has experts and runs."""
    for layers in (2, 4, 8):
        try:
            config = tiny_config(model_type, layers, **CHANGES.get(model_type, {}))
            with torch.device("meta"):
                if sum(p.numel() for p in randomised(config).parameters()) > MAX_PARAMETERS:
                    raise ValueError("too large")
            model = randomised(config)
            if not any(
                "Expert" in type(m).__name__ or "expert" in n for n, m in model.named_modules()
            ):
                raise ValueError("no experts")
            if outputs(model).isfinite().all():
                return model
        except Exception:
            if layers == 8:
                raise
    raise ValueError("not finite")


def verdict(model: torch.nn.Module) -> str:
    skipped, reason, routing = [], None, {}
    while True:
        try:
            config = Int8Config(modules_to_not_convert=skipped)
            expected = outputs(rounded(model, config), routing)
            break
        except ValueError as error:
            refusal = re.search(r"a \w+: (.*?)[.:] .*convert=\['(.*)'\]", str(error))
            if not refusal or refusal[2] in skipped:
                raise
            reason = refusal[1]
            skipped.append(refusal[2])
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/float")
        loaded = type(model).from_pretrained(f"{folder}/float", quantization_config=config)
        loaded.save_pretrained(f"{folder}/int8")
        again = type(model).from_pretrained(f"{folder}/int8")
        for param in (*loaded.parameters(), *again.parameters()):
            param.data = param.data.clone()  # torch's float sums depend on a file's alignment
        results = [outputs(m, routing) for m in (quantize_model(model, config), loaded, again)]
    errors = [distance(result, expected) for result in results]
    if not max(errors) < 1e-4 or not torch.equal(results[1], results[2]):
        return f"WRONG {errors}"
    return f"Refused, since {reason}; matches with its experts skipped" if reason else "Matches"


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    groups = defaultdict(list)
    for model_type in sys.argv[1:] or moe_model_types():
        try:
            model = build(model_type)
        except Exception as error:
            result = "Not run: no tiny text model could be built"
            print(f"{model_type}: {error!r}"[:150], file=sys.stderr)
        else:
            try:
                result = verdict(model)
            except Exception as error:
                result = f"WRONG {error!r}"[:300]
        groups[result].append(f"`{model_type}`")
    print("| Result | Model types |\n|---|---|")
    for result, names in sorted(groups.items()):
        print(f"| {result} ({len(names)}) | {', '.join(names)} |")
    return any(result.startswith("WRONG") for result in groups)


if __name__ == "__main__":
    sys.exit(main())
