"""Loading a distributed checkpoint that was saved without our options.

`torch.distributed.checkpoint.load` fills in the loading optimizer's own state dict, and wants every
key of it. It asks the optimizer nothing, and only its planner knows what the checkpoint has.
"""

from collections.abc import Container
from functools import reduce
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from . import options
from .state.keys import AVERAGE, CODES, LOW_BITS, MASTER_COPY, SCALES, STEP
from .state.saving import name_dtypes

# If the step is needed after all, `load_state_dict` says so.
_OPTIONAL_STATE = (LOW_BITS, MASTER_COPY, AVERAGE, STEP)
_OPTIONAL_IN_GROUPS = (*options.DEFAULTS, *options.OTHER_KEYS)


def _our_prefixes(wanted: dict[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """How the names in our groups start, and those in their parameters' state.

    A group is "param_groups.0" with a list of "params", or else has the name of its one parameter.
    """
    stamps = [name for name in wanted if name.endswith(f".{options.FORMAT_KEY}")]
    of_groups, of_state = [stamp.removesuffix(options.FORMAT_KEY) for stamp in stamps], []
    for prefix in of_groups:
        root, _, group = prefix.removesuffix(".").rpartition("param_groups.")
        of_state += [f"{root}state.{param}." for param in wanted.get(f"{prefix}params", [group])]
    return tuple(of_groups), tuple(of_state)


def _child(parent: Any, key: Any) -> Any:
    """A path has the numbers of an optimizer's own state dict as strings."""
    return parent[key if isinstance(key, int) or key in parent else int(key)]


class LoadPlanner(DefaultLoadPlanner):
    """Pass one as `planner` to `dcp.load`, and the checkpoint may lack the keys of our options.

    It takes the arguments of torch's default planner, and insists on every other key as that does.
    """

    def set_up_planner(self, state_dict: Any, *arguments: Any, **keywords: Any) -> None:
        name_dtypes(state_dict)
        super().set_up_planner(state_dict, *arguments, **keywords)
        if self.mappings and self.metadata:
            self._reconcile(self.metadata.state_dict_metadata)

    def _reconcile(self, stored: Container[str]) -> None:
        wanted = self.state_dict  # by flattened name
        of_groups, of_state = _our_prefixes(wanted)
        for name in [name for name in wanted if name not in stored]:
            key = name.rpartition(".")[2]
            if name.startswith(of_groups) and key in _OPTIONAL_IN_GROUPS:
                del wanted[name]  # and so it keeps the value that it has
            elif name.startswith(of_state) and key in _OPTIONAL_STATE:
                self._replace(name, None)
            elif name.startswith(of_state) and (floats := name.removesuffix(CODES)) in stored:
                # They go under the codes' key, since torch may keep only the keys that it knows.
                wanted[floats] = torch.empty_like(wanted[name], dtype=torch.float32)
                self.mappings[floats] = self.mappings[name]
                self._replace(name, wanted[floats])
                self._replace(floats + SCALES, None)

    def _replace(self, name: str, value: Any) -> None:
        """Put `value` in the state dict, and do not ask the checkpoint for that name."""
        *parents, key = self.mappings[name]
        parent: Any = reduce(_child, parents, self.original_state_dict)
        parent[key] = value
        del self.state_dict[name]
