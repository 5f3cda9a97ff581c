"""We are a guest in the user's process, and leave other libraries as they are."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

import numbakern.integrations
from numbakern.optim import FusedAdamW
from synthetic.gguf_files import original, tiny_gguf
from synthetic.models import tiny_tokenizer
from tests.support import ROOT, run_python

LIBRARIES = ("torch", "transformers", "accelerate", "peft")
WRAPPED = [
    "peft.get_peft_model_state_dict",
    "peft.peft_model.PeftModel.requires_grad_",
    "peft.peft_model.get_peft_model_state_dict",
    "peft.peft_model.load_peft_weights",
    "peft.tuners.tuners_utils.BaseTuner.inject_adapter",
    "peft.utils.other.ModulesToSaveWrapper.update",
]
# It runs before anything of ours is imported, so it cannot be in this module, which imports some.
BEFORE = """
    import sys, warnings
    import accelerate, peft, torch, transformers
    import torch.distributed.checkpoint, torch.distributed.fsdp
    warnings.simplefilter("ignore")

    def use(model, optimizer_class):
        tokens = torch.tensor([[5, 6, 7]])
        model.generate(tokens, max_new_tokens=2, do_sample=False)
        targets = ["experts.gate_up_proj"]
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], target_parameters=targets)
        )
        optimizer = optimizer_class(p for p in model.parameters() if p.requires_grad)
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.state_dict()
        model.merge_and_unload()

    # The libraries change themselves when they are first used.
    use(transformers.AutoModelForCausalLM.from_pretrained(folder), torch.optim.AdamW)
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] in libraries]
    members = [v for module in modules for v in vars(module).values() if issubclass(type(v), type)]
    classes = [kind for kind in members if str(kind.__module__).split(".")[0] in libraries]
    before = {id(owner): (owner, dict(vars(owner))) for owner in modules + classes}
    assert "numbakern" not in sys.modules

    from tests.test_guest import changes, use_numbakern
    use_numbakern(use, folder)
    print(*changes(before.values()))
"""


def use_numbakern(use, folder):
    for module in pkgutil.iter_modules(numbakern.integrations.__path__):
        import_module(f"numbakern.integrations.{module.name}")
    import_module("numbakern.optim.checkpoint")
    for source in (Path(folder, "model.gguf"), folder):
        use(numbakern.load(source)[0], lambda params: FusedAdamW(params, ema_decay=0.9))


def is_code(value):
    return callable(value) or hasattr(type(value), "__get__")


def is_ours(code):
    """`functools.wraps` copies a function's module, but not its globals."""
    home = (
        code.__globals__["__name__"]
        if inspect.isfunction(code)
        else getattr(code, "__module__", "")
    )
    return str(home).startswith("numbakern")


def changes(recorded):
    """Code that was replaced, removed or added. Counters and caches may change."""
    found = set()
    for owner, old in recorded:
        new = dict(vars(owner))
        is_class = inspect.isclass(owner)
        place = f"{owner.__module__}.{owner.__qualname__}" if is_class else owner.__name__
        for name in old.keys() | new.keys():
            was, now = old.get(name), new.get(name)
            if was is now or not (is_code(was) or is_code(now)):
                continue
            if is_class or name in old or is_ours(now):  # or a module has imported it lazily
                found.add(f"{place}.{name}")
    return sorted(found)


@pytest.mark.slow
def test_other_libraries_stay_as_they_are(tmp_path):
    original("mixtral").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    tiny_gguf(tmp_path / "model.gguf", "mixtral", "Q8_0")
    settings = f"\n    folder, libraries = {str(tmp_path)!r}, {LIBRARIES}"
    assert run_python(settings + BEFORE).split() == WRAPPED


def test_the_source_scans_no_heap_and_inspects_no_frame():
    spying = re.compile(
        r"\b(get_objects|get_referrers|get_referents|_getframe|_current_frames|currentframe"
        r"|inspect\.stack|extract_stack|walk_stack|f_back|f_locals|f_globals)\b"
    )
    files = (ROOT / "numbakern").rglob("*.py")
    assert [(file.name, name) for file in files for name in spying.findall(file.read_text())] == []
