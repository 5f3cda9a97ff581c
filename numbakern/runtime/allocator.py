"""glibc's allocator, for a process that is our own."""

import ctypes
import platform

_MMAP_THRESHOLD = -3  # of mallopt


def give_back_freed_memory() -> None:
    """Map each block of 1 MiB or more by itself, so that freeing it returns it to the system.

    glibc otherwise raises that limit up to 32 MiB, and a step of training leaves its heap with
    holes of about the size of all that is in use.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 20)
