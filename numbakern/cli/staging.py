"""Writing a folder beside its place and renaming it at the end, so that it is never half there.

.OUT.partial-xxxx/
    lock     held for as long as the run lives
    marker   says that the folder is ours, and is written once the lock is held
    new/     becomes OUT
    old/     what OUT was
"""

import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..runtime.interrupts import uninterrupted
from .destination import holds
from .signals import exit_on

_INFIX, _MARKER = ".partial-", "numbakern-staging"


def _remove(work: Path) -> None:
    out = work.with_name(work.name[1:].rpartition(_INFIX)[0])
    if (work / "old").exists() and (work / "new").exists() and not out.exists():
        (work / "old").rename(out)  # the run ended between its two renames
    for name in ("old", "new"):
        if (work / name).exists():
            shutil.rmtree(work / name)
    for name in (_MARKER, "lock"):  # last, so that the next run can finish this
        (work / name).unlink(missing_ok=True)
    work.rmdir()


def sweep(parent: Path, source: Path) -> None:
    """Remove what killed runs have left in `parent`."""
    for work in parent.glob(f".?*{_INFIX}*"):
        with suppress(OSError):  # a live run's lock times out, and another user's is not ours
            if (work / _MARKER).is_file() and not work.is_symlink() and not holds(work, source):
                with FileLock(work / "lock", timeout=0):
                    _remove(work)


@contextmanager
def beside(out: Path) -> Iterator[Path]:
    """A place to write in, which is gone afterwards unless it has been given to `publish`."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            stack.enter_context(exit_on(number, 128 + number))
        work = Path(tempfile.mkdtemp(prefix=f".{out.name}{_INFIX}", dir=out.parent))
        try:
            stack.enter_context(FileLock(work / "lock"))
            (work / _MARKER).touch()
            yield work / "new"
        finally:
            with suppress(OSError):
                _remove(work)


def publish(new: Path, out: Path) -> None:
    with uninterrupted():
        if out.exists():
            out.rename(new.with_name("old"))
        new.rename(out)
