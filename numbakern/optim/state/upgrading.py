"""Groups that 0.1.0 saved, whose `parameters()` lacked int8 weights, experts and their biases."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ...quantized.tensor import QuantizedWeight
from ..options import Group


def _were_buffers(params: Sequence[Tensor]) -> Iterator[bool]:
    biases: set[tuple[int, ...]] = set()  # the shapes that those of the last experts would have
    for param in params:
        if isinstance(param, QuantizedWeight):
            biases |= {param.shape[:-1]} if param.dim() == 3 else set()
            yield param.dim() == 3 or param.is_writable
        else:
            biases = biases if param.shape in biases and not param.requires_grad else set()
            yield bool(biases)


def upgraded(group: Group, saved: Group) -> Group:
    """With a place for each of those, if they are just what is missing. None of them had state."""
    added = list(_were_buffers(group["params"]))
    missing = len(added) - len(saved["params"])
    if missing == sum(added) - 1 and added[:1] == [True]:  # an embedding that is tied to the head
        added[0] = False
    if not missing or missing != sum(added):
        return saved
    numbers = iter(saved["params"])
    rest = {key: value for key, value in saved.items() if key != "param_names"}
    return rest | {"params": [None if is_new else next(numbers) for is_new in added]}
