"""The thread that takes the engine's steps, and the bounded queue before it."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress

from ..engine import Engine, Stream
from ..engine.request import Request
from .errors import Refusal

QUIET_SECONDS = 10.0  # after which a stream shows that it is still alive
BATCH_SECONDS = 0.04  # of tokens are sent together, since each write takes time from the kernels


class Worker:
    """But for `running`, its methods belong to the event loop's thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self._places = engine, engine.scheduler.max_sequences + max_queue
        self.taken = 0
        self._wake, self._is_closed = threading.Event(), False

    def _work(self, on_end: Callable[[], None]) -> None:
        scheduler = self.engine.scheduler
        try:
            while not self._is_closed:
                self._wake.wait()
                self._wake.clear()
                self.engine.work(
                    lambda: self._is_closed or not (scheduler.waiting or scheduler.running)
                )
        finally:
            on_end()

    @contextmanager
    def running(self, on_end: Callable[[], None]) -> Iterator[None]:
        (thread := threading.Thread(target=self._work, args=(on_end,), daemon=True)).start()
        try:
            yield
        finally:
            self._is_closed = True
            self._wake.set()
            thread.join()

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """One for each answer, from before its prompt is read until its client has it or leaves."""
        if count > self._places:
            raise Refusal(
                f"that asks for {count} answers, but the server has {self._places} places"
            )
        if self.taken + count > self._places:
            message = "the server's queue is full; try again shortly, or raise --max-queue"
            raise Refusal(message, 429, "rate_limit_exceeded")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count

    async def follow(
        self, requests: list[Request], is_eager: bool
    ) -> AsyncGenerator[list[Stream], None]:
        """Yields their streams when one ends, after a quiet time, and if eager as tokens come.

        Closing it ends them.
        """
        loop, news, due = asyncio.get_running_loop(), asyncio.Event(), 0.0

        def tell(has_ended: bool) -> None:
            nonlocal due
            if has_ended or (is_eager and time.monotonic() >= due):
                due = time.monotonic() + BATCH_SECONDS
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(news.set)

        streams = [self.engine.submit(request, tell) for request in requests]
        self._wake.set()
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(QUIET_SECONDS):
                        await news.wait()
                news.clear()
                yield streams
        finally:
            for stream in streams:
                stream.close()
