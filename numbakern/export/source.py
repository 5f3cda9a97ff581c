"""The model and the adapter that are exported, and what can be made of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..models.adapter import Terms, open_adapter
from ..models.checkpoint import Folder, GGUFFile
from ..models.families import layout_of
from ..models.locating import SETTINGS, folder_of, locate
from ..models.tensors import Unsupported
from . import changes
from .contents import Contents, with_file_type
from .inventory import Inventory
from .of_file import of_file
from .of_folder import of_folder

_FOR_A_MODEL = "use llama.cpp's convert_hf_to_gguf.py"
_FOR_AN_ADAPTER = "check that it is for this model, or merge it with PEFT and export that folder"


@contextmanager
def _refusing(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise ValueError(f"cannot export {what}: {error}; {remedy}") from None


class Source:
    """What the native decoder cannot run raises ValueError."""

    def __init__(self, model: str, file: str | None, adapter: str | None) -> None:
        self._adapter, name = adapter, locate(model, file, {})
        self.checkpoint: GGUFFile | Folder
        with _refusing(model, _FOR_A_MODEL):
            if os.path.isfile(name):
                self.checkpoint = GGUFFile(name)
            else:  # the weights are fetched once the settings are known to do
                layout_of(Folder(folder_of(name, {}, SETTINGS)).config)
                self.checkpoint = Folder(folder_of(name, {}))
                self.checkpoint.tokenizer()
            config = self.checkpoint.config
            self._layout, tensors = layout_of(config), self.checkpoint.tensors()
        blamed = (f"the adapter {adapter}", _FOR_AN_ADAPTER) if adapter else (model, _FOR_A_MODEL)
        with _refusing(*blamed):
            self._inventory = Inventory(config, tensors, self.adapter())
        if adapter and not self._inventory.terms:
            raise ValueError(f"the adapter {adapter} changes nothing; train it, or leave it out")

    def adapter(self) -> Terms | None:
        """A fresh one, since a description uses it up."""
        return open_adapter(self._adapter, self.checkpoint.config, {}) if self._adapter else None

    def _model(self, type: str | None) -> Contents:
        if isinstance(self.checkpoint, Folder):
            return of_folder(self.checkpoint, self._inventory, self._layout, type)
        return of_file(self.checkpoint.path)

    def merged(self, type: str | None) -> Contents:
        """`type` is for what is rounded anew: all matrices of a folder, but not all of a file."""
        terms = self._inventory.terms
        if type and not terms and isinstance(self.checkpoint, GGUFFile):
            raise ValueError(
                "of a GGUF file, --type is only for the tensors that an adapter changes; leave it "
                "out, or use llama-quantize"
            )
        model = self._model(type)
        if not terms and isinstance(self.checkpoint, GGUFFile):
            return model
        found = changes.in_file(terms, self._layout, model)
        return with_file_type(changes.merged(model, found, type))

    def adapter_only(self, type: str | None) -> Contents:
        terms = changes.in_file(self._inventory.terms, self._layout, model := self._model(None))
        return changes.adapter_file(model, terms, self._layout, type)
