"""A GGUF file as it is, or a split one as a whole."""

from pathlib import Path

from gguf import GGUFReader, GGUFValue

from ..models.gguf.container import open_container
from .contents import Contents, FileTensor

# The reader's own fields, and what was true of that very file alone.
_LEFT_OUT = ("GGUF.", "split.", "general.uuid")


def of_file(path: Path) -> Contents:
    tensors = open_container(path).tensors  # first, since the reader below trusts the file
    keys = {
        key: GGUFValue(value, *field.types)
        for key, field in GGUFReader(path).fields.items()
        if not key.startswith(_LEFT_OUT) and (value := field.contents()) != []  # it writes no []
    }
    return Contents(keys, {name: FileTensor.of_stored(stored) for name, stored in tensors.items()})
