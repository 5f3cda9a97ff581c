"""Object code on disk, under a name that holds a digest of everything that it depends on.

Numba's cache is not used: its key leaves out options and helpers in other files, so it can serve
stale code. A cache that cannot be read or written costs time, and is never an error.
"""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 64 << 20  # a kernel is 2 to 200 KB, so this is room for many versions and CPUs
_CHECKSUM_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("NUMBAKERN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numbakern")


def is_writable() -> bool:
    """Or, if the folder does not exist yet, whether it can be made."""
    place = folder().absolute()
    existing = next(path for path in (place, *place.parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    path = folder() / f"{name}.kernel"
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(name, code) else None


def write(name: str, code: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        draft = folder() / f"draft-{uuid.uuid4().hex}.kernel"
        draft.write_bytes(_checksum(name, code) + code)
        draft.replace(folder() / f"{name}.kernel")
        _evict()


def _evict() -> None:
    entries = [(path.stat(), path) for path in folder().glob("*.kernel")]
    room = MAX_BYTES
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
