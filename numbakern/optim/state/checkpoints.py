"""Loading a distributed checkpoint that was saved without our options.

`torch.distributed.checkpoint.load` fills in the loading optimizer's own state dict, and wants every
key of it. It asks the optimizer nothing, so we wrap its default planner, which alone knows what the
checkpoint has. The wrapper acts only on our keys.
"""

from collections.abc import Container
from functools import wraps
from typing import Any

import torch

from .. import options
from .._compat import Request, default_load_planner
from .keys import AVERAGE, CODES, LOW_BITS, MASTER_COPY, SCALES, STEP

# If the step is needed after all, `load_state_dict` says so.
_OPTIONAL_STATE = (LOW_BITS, MASTER_COPY, AVERAGE, STEP)


def name_dtypes(values: Any) -> None:
    """In our groups, wherever in a state dict they are. torch refuses to gather a dtype, and its
    loader forgets one.
    """
    if isinstance(values, list):
        for value in values:
            name_dtypes(value)
    elif isinstance(values, dict):
        for key, value in values.items():
            stamp = str(key).removesuffix("state_dtype") + options.FORMAT_KEY
            if isinstance(value, torch.dtype) and stamp in values:
                values[key] = str(value)
            name_dtypes(value)


def _our_prefixes(request: Request) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """How the names in our groups start, and those in their parameters' state.

    A group is "param_groups.0" with a list of "params", or else has the name of its one parameter.
    """
    names, of_state = set(request.names()), []
    stamps = [name for name in names if name.endswith(f".{options.FORMAT_KEY}")]
    of_groups = [stamp.removesuffix(options.FORMAT_KEY) for stamp in stamps]
    for prefix in of_groups:
        root, _, group = prefix.removesuffix(".").rpartition("param_groups.")
        params = request[f"{prefix}params"] if f"{prefix}params" in names else [group]
        of_state += [f"{root}state.{param}." for param in params]
    return tuple(of_groups), tuple(of_state)


def _reconcile(request: Request, stored: Container[str]) -> None:
    of_groups, of_state = _our_prefixes(request)
    for name in [name for name in request.names() if name not in stored]:
        key = name.rpartition(".")[2]
        if name.startswith(of_groups) and (key in options.DEFAULTS or key in options.OTHER_KEYS):
            request.leave(name)
        elif name.startswith(of_state) and key in _OPTIONAL_STATE:
            request.replace(name, None)
        elif name.startswith(of_state) and (floats := name.removesuffix(CODES)) in stored:
            # They go under the key of the codes, since torch may keep only the keys that it knows.
            request.replace(name, torch.empty_like(request[name], dtype=torch.float32), floats)
            request.replace(floats + SCALES, None)


def teach_the_loader() -> None:
    """Once, and only if something has imported it."""
    planner = default_load_planner()
    if planner is None or hasattr(planner.set_up_planner, "knows_numbakern"):
        return
    original = planner.set_up_planner

    @wraps(original)
    def set_up_planner(self: Any, state_dict: Any, *arguments: Any, **keywords: Any) -> None:
        name_dtypes(state_dict)
        original(self, state_dict, *arguments, **keywords)
        if (request := Request.of(self)) is not None:
            _reconcile(request, self.metadata.state_dict_metadata)

    set_up_planner.knows_numbakern = True  # type: ignore[attr-defined]
    planner.set_up_planner = set_up_planner
