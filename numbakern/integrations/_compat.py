"""torch's private names that the integrations share."""

import weakref

from torch import nn

# Every table of hooks, and every flag about them, whatever this torch calls them.
_HOOKS = [name for name in vars(nn.Module()) if "hook" in name]


def move_hooks(old: nn.Module, new: nn.Module) -> None:
    """Give `new` the very tables of `old`, since a hook's handle removes it from those."""
    for name in _HOOKS:
        table = vars(new)[name] = getattr(old, name)
        for hook in table.values() if isinstance(table, dict) else ():
            owner = getattr(hook, "module", None)  # hooks of load_state_dict remember theirs
            if isinstance(owner, weakref.ref) and owner() is old:
                hook.module = weakref.ref(new)
