"""Which parameters are idle, that is, have no gradient, and whether that keeps changing."""

from typing import Any

# A plan takes a few dozen steps' time to make, so watching idle tensors for this long costs about
# as much as dropping them and taking them up again.
PATIENCE = 100


class IdleParameters:
    """It outlives a plan. While it varies, plans cover the idle parameters too."""

    def __init__(self) -> None:
        self.is_idle: list[bool] = []
        self._steps_unchanged = PATIENCE

    @property
    def varies(self) -> bool:
        return self._steps_unchanged < PATIENCE

    def note(self, grads: list[Any]) -> None:
        is_idle = [grad is None for grad in grads]
        if is_idle == self.is_idle:
            self._steps_unchanged += 1
        else:
            self._steps_unchanged = 0 if self.is_idle else PATIENCE
            self.is_idle = is_idle
