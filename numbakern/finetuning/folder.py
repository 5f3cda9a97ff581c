"""The folder of a run, from which the same command can go on.

OUT/
    numbakern_run.json         what is trained, and the losses so far
    adapter_config.json        the adapter, as of the last save
    adapter_model.safetensors
    .checkpoints/              the Trainer's, until the run has finished
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from ..models.adapter import FILES

RECORD, _WORK = "numbakern_run.json", ".checkpoints"
_STATE = "trainer_state.json"  # which the Trainer writes last


class Checkpoint(NamedTuple):
    step: int
    steps: int  # of the whole run
    path: Path


def _read(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


class RunFolder:
    """Raises FileExistsError unless `path` is new, empty, or a run's."""

    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / _WORK
        self.record = self._recorded()

    def _recorded(self) -> dict[str, Any]:
        """Nothing for a run that has saved no step, which any other may so replace."""
        record = _read(self.path / RECORD)
        is_ours = isinstance(record, dict) and "recipe" in record
        begun = {self.work, self.work / "lock", self.work / RECORD, is_ours and self.path / RECORD}
        if not self.path.is_file() and all(path in begun for path in self.path.rglob("*")):
            return {}
        if not is_ours:
            raise FileExistsError(
                f"{self.path} exists, and is not a folder that finetune made; choose another OUT"
            )
        if "loss_after" in record and not all((self.path / name).exists() for name in FILES):
            raise FileExistsError(
                f"the adapter of the run in {self.path} is gone; choose another OUT"
            )
        return record

    def check(self, recipe: dict[str, Any]) -> None:
        """Raise if a run was begun here with other values for these."""
        for name, value in recipe.items():
            if (old := self.record.get("recipe", recipe).get(name)) != value:
                other = f"{name} {old}" if name.startswith("--") else f"another {name}"
                raise FileExistsError(
                    f"{self.path} holds a run with {'no ' + name if old is None else other}; give "
                    "that run's arguments to go on with it, or choose another OUT"
                )

    @contextmanager
    def held(self, recipe: dict[str, Any]) -> Iterator[None]:
        self.check(recipe)
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work / "lock", timeout=0).acquire()
        except Timeout:
            raise FileExistsError(
                f"another run is writing to {self.path}; wait for it, or choose another OUT"
            ) from None
        with lock:
            self.record = self._recorded()  # another run may just have ended
            self.check(recipe)
            self.note(recipe=recipe)
            yield
        for checkpoint in self.work.glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        (self.work / "lock").unlink(missing_ok=True)
        with suppress(OSError):
            self.work.rmdir()

    def note(self, **facts: Any) -> None:
        self.record |= facts
        (new := self.work / RECORD).write_text(json.dumps(self.record, indent=2) + "\n")
        new.replace(self.path / RECORD)

    def last_checkpoint(self) -> Checkpoint | None:
        """Any that a kill has left unfinished is removed."""
        whole = []
        for path in self.work.glob("checkpoint-*"):
            if isinstance(state := _read(path / _STATE), dict):
                whole.append(Checkpoint(state["global_step"], state["max_steps"], path))
            else:
                shutil.rmtree(path)
        return max(whole, default=None)

    def publish(self, checkpoint: Checkpoint) -> None:
        """Make its adapter the folder's."""
        for name in FILES:
            shutil.copyfile(checkpoint.path / name, self.work / name).replace(self.path / name)
        self.note(step=checkpoint.step, steps=checkpoint.steps)
