"""llama.cpp's adapter file as low-rank terms.

For a tensor NAME of [..., out, in] it has NAME.lora_a, [..., rank, in], and NAME.lora_b,
[..., out, rank], in the tensor's own order of rows and columns.
"""

from collections import Counter
from pathlib import Path

from ...quantized.low_rank import LowRank
from ..tensors import Shape, some
from .container import open_container
from .errors import GGUFError, damaged, unsupported
from .places import Layout, Place, summed

_REMEDY = "Use the folder that PEFT saved"


class AdapterFile:
    """What is damaged in it, or does not fit the model, raises GGUFError."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._file, self._layout = open_container(path), layout
        keys, architecture = self._file.metadata, layout.conversion.architecture
        if keys.get("general.type", None) != "adapter" or keys.get("adapter.type", None) != "lora":
            raise GGUFError(f"{path} is no LoRA adapter. Give it as the model, or give an adapter")
        if (own := keys.text("general.architecture")) != architecture:
            raise self._misfit(f"it is for {own}, and the model is {architecture}")
        if "adapter.alora.invocation_tokens" in keys:
            raise unsupported(path, "it acts only after certain tokens (aLoRA)", _REMEDY)
        is_scaled = keys.get("adapter.lora.alpha", 0) != 0
        self._alpha = keys.positive("adapter.lora.alpha") if is_scaled else None
        # As many rows as the model's tensor, by which `places` finds the parts of a merged one.
        self._second = {
            name.removesuffix(".lora_b"): stored
            for name, stored in self._file.tensors.items()
            if name.endswith(".lora_b")
        }
        self._rows_taken: Counter[str] = Counter()
        if not self._second:
            raise damaged(path, "it has no tensors")

    def _misfit(self, cause: str) -> GGUFError:
        return GGUFError(
            f"the adapter {self._file.path} does not fit: {cause}. Give the model that it is for"
        )

    def _term(self, place: Place, shape: Shape) -> LowRank:
        if (first := f"{place.name}.lora_a") not in self._file.tensors:
            raise damaged(self._file.path, f"{first} is missing")
        a, b = self._file.tensors[first].decoded(), self._second[place.name].decoded()
        (*stack, height, channels), (rows, rank) = shape, (1, *b.shape)[-2:]
        is_whole = a.shape == (*stack, rank, channels) and b.shape == (*stack, rows, rank)
        if not is_whole or rows <= place.rows.max():
            wanted = [*stack, len(place.rows), channels]
            raise self._misfit(f"{place.name} is {wanted}, not {[*b.shape]} by {[*a.shape]}")
        if not (a.isfinite().all() and b.isfinite().all()):
            raise damaged(self._file.path, f"{place.name} has values that are not finite")
        self._rows_taken[place.name] += len(place.rows)
        scaling = self._alpha / rank if self._alpha else 1.0
        return place.in_module(LowRank(a, b.mT * scaling), height)

    def term(self, module: str, shape: Shape) -> LowRank | None:
        places = self._layout.places(module, shape[-2], self._second)
        terms = [self._term(p, shape) for p in places if p.name in self._second and not p.by_head]
        return summed(terms) if terms else None

    def finish(self) -> None:
        taken = {f"{name}.lora_{side}" for name in self._rows_taken for side in "ab"}
        if left := sorted(self._file.tensors.keys() - taken):
            cause = f"the decoder has no place for {some(left)}"
            raise unsupported(self._file.path, cause, f"Check that it is for this model. {_REMEDY}")
        for name, taken_rows in self._rows_taken.items():
            if (rows := self._second[name].shape[-2]) != taken_rows:
                raise self._misfit(f"{name} has {taken_rows} rows, not {rows}")
