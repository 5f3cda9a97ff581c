"""An adapter as one low-rank term for each tensor of a file: merged, or as a file of its own."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from ..models.gguf.places import Layout, summed
from ..models.tensors import some
from ..quantized.low_rank import LowRank
from .contents import Contents, FileTensor, typed
from .types import finer_than, fitting

Changes = Mapping[str, LowRank]  # by the file's names
_HEAD, _EMBEDDING = "output.weight", "token_embd.weight"


def in_file(terms: Mapping[str, LowRank], layout: Layout, model: Contents) -> Changes:
    found, tensors = defaultdict(list), {_HEAD: model.tensors[_EMBEDDING]} | model.tensors
    for module, term in terms.items():
        for place in layout.places(module, term.b.shape[-1], tensors):
            if place.name not in tensors:
                raise ValueError(
                    f"the file has no {place.name} for the adapter of {module}; convert the model "
                    "again, with a current llama.cpp"
                )
            found[place.name].append(place.in_file(term, (1, *tensors[place.name].shape)[-2]))
    return {name: summed(parts) for name, parts in found.items()}


def _with(tensor: FileTensor, term: LowRank, type: str) -> FileTensor:
    a, b = (factor.reshape(-1, *factor.shape[-2:]) for factor in term)

    def values(matrix: int, rows: slice) -> Tensor:
        return tensor.values(matrix, rows) + b[matrix, :, rows].T @ a[matrix]

    return FileTensor(fitting(type, tensor.shape[-1]), tensor.shape, values)


def merged(model: Contents, changes: Changes, type: str | None) -> Contents:
    """A tied head parts from the embedding, which its adapter leaves as it is."""
    tensors = dict(model.tensors)
    for name, term in changes.items():
        tensor = tensors.get(name) or tensors[_EMBEDDING]
        is_router = "ffn_gate_inp" in name  # whose rounding would send tokens to other experts
        tensors[name] = _with(tensor, term, "F32" if is_router else type or finer_than(tensor.type))
    return Contents(model.keys, tensors)


def adapter_file(model: Contents, changes: Changes, layout: Layout, type: str | None) -> Contents:
    """The scaling is in lora_b, since a file has one alpha and an adapter may have several."""
    idle = layout.conversion.without_adapters
    if lost := [n for n in changes if n not in model.tensors or n.split(".")[-2] in idle]:
        raise ValueError(
            f"llama.cpp's adapters do not work on {some(lost)} of this model; leave out "
            "--adapter-only, to merge it"
        )
    keys = {
        "general.architecture": layout.conversion.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 0.0,  # for no further scaling
    }
    tensors = {
        f"{name}.lora_{side}": FileTensor.of_floats(factor, type or "F32")
        for name, term in changes.items()
        for side, factor in (("a", term.a), ("b", term.b.mT))
    }
    return Contents(typed(keys), tensors)
