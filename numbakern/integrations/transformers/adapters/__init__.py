"""PEFT on a quantised model. It looks for float parameters, and would pass over codes in silence.

PEFT has no hook for that. If it is installed, some of its methods are wrapped here, and they
behave as before for a model without quantised modules.
"""

from . import _compat, experts, files, injecting, merging

_compat.wrap("tuners.tuners_utils.BaseTuner", "inject_adapter", injecting.preparing)
_compat.wrap("utils.ModulesToSaveWrapper", "update", injecting.copying_floats)
_compat.wrap("tuners.lora.ParamWrapper", "get_param", experts.describing)
_compat.wrap("tuners.lora.ParamWrapper", "forward", experts.passing_factors)
_compat.wrap("peft_model", "load_peft_weights", files.reading_codes)
for _place in ("", "peft_model"):  # transformers takes it from the first
    _compat.wrap(_place, "get_peft_model_state_dict", files.leaving_out_frozen)
_compat.wrap("tuners.tuners_utils.BaseTuner", _compat.UNLOAD, merging.keeping_ties)
_compat.wrap_in_every_layer("merge", merging.merging)
_compat.wrap_in_every_layer("unmerge", merging.unmerging)
