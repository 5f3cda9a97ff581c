"""All that we replace in another library: the functions of PEFT that it has no hook for.

Each behaves as before for a float model. The rest is done on our own models' layers.
"""

from functools import wraps
from typing import Any

from .. import floats
from . import files, injecting
from ._compat import wrap


def _keeping_frozen(own: Any) -> Any:
    @wraps(own)
    def requires_grad_(self: Any, requires_grad: bool = True) -> Any:
        return (floats.set_trainable if floats.holds_quantized(self) else own)(self, requires_grad)

    return requires_grad_


# Every adapter is made here. Nothing tells the model beforehand, or shows it the new layers.
wrap("tuners.tuners_utils.BaseTuner", "inject_adapter", injecting.preparing)
# Prompt learning makes its copies of modules without injecting anything.
wrap("utils.ModulesToSaveWrapper", "update", injecting.copying_floats)
# It would make every weight float, and a model never meets the PeftModel around it.
wrap("PeftModel", "requires_grad_", _keeping_frozen)
# PEFT looks a file's keys up, and fails on codes, before any hook of `load_state_dict` runs.
wrap("peft_model", "load_peft_weights", files.reading_codes)
# It picks from a state dict that has to stay whole. transformers takes it from the first place.
wrap("", "get_peft_model_state_dict", files.leaving_out_frozen)
wrap("peft_model", "get_peft_model_state_dict", files.leaving_out_frozen)
