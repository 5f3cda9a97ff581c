"""What happens between steps: the progress bar, saving, and stopping at Ctrl-C."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from .folder import Checkpoint, RunFolder


class Progress(TrainerCallback):
    def __init__(self, folder: RunFolder, minutes: float) -> None:
        self._folder, self._seconds, self._saved = folder, 60 * minutes, time.monotonic()
        self._cleanup, self._is_interrupted = ExitStack(), False

    def _interrupt(self, *_: Any) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._is_interrupted = True
        print("\nsaving after this step; Ctrl-C again stops at once", file=sys.stderr)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises KeyboardInterrupt at its end, if training has stopped for that."""
        with self._cleanup:
            if callable(usual := signal.getsignal(signal.SIGINT)):
                signal.signal(signal.SIGINT, self._interrupt)
                self._cleanup.callback(signal.signal, signal.SIGINT, usual)
            yield
        if self._is_interrupted:
            print(f"{self._folder.path} is saved; the same command goes on", file=sys.stderr)
            raise KeyboardInterrupt

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        pause = 0.1 if sys.stderr.isatty() else 30  # seconds; a log would fill up
        bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", mininterval=pause)
        self._bar = self._cleanup.enter_context(bar)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._is_interrupted
        is_due = time.monotonic() - self._saved >= self._seconds
        control.should_save = is_due or control.should_training_stop

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if "loss" in logs:
            self._bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)
            self._bar.update()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        path = self._folder.work / f"checkpoint-{state.global_step}"
        self._folder.publish(Checkpoint(state.global_step, state.max_steps, path))
        self._saved = time.monotonic()
