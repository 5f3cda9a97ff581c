"""Telling a busy machine from a hiccup, by how long a program's caller waited for the others."""

_MS = 1_000_000  # all times are in nanoseconds
STALL = 1 * _MS  # under a time slice, and far over a wake-up
MAX_DEBT = 9 * _MS
MAX_BLAME = 4 * _MS  # for one stall, so that it takes three to rest a pool that was doing well
FIRST_REST, MAX_REST = 100 * _MS, 2000 * _MS


class Stalls:
    """Stalls run up a debt, and work pays it off at a quarter of its time."""

    def __init__(self) -> None:
        self.rest_until = self.debt = self._rest = 0

    def note(self, start: int, end: int, busy: int) -> None:
        """A call on the pool, in which the caller worked for `busy`."""
        idle = end - start - busy
        if idle > STALL and idle > busy // 2:
            self.debt = min(self.debt + min(idle, MAX_BLAME), MAX_DEBT)
            if self.debt == MAX_DEBT:  # and stays so, so that the next trial costs one stall
                self._rest = min(2 * self._rest or FIRST_REST, MAX_REST)
                self.rest_until = end + self._rest
        elif self.debt:
            self.debt = max(self.debt - busy // 4, 0)
            self._rest = self._rest if self.debt else 0
