"""Racing contenders against each other, in turns, so that a busy machine slows them alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..runtime.threads import get_backend, set_backend

OURS, LIMIT = "numbakern", "limit"
ON_NUMBA = f"{OURS}, numba backend"
SETTLE_SECONDS = 0.03  # for which a pool's threads may go on spinning, in the way of the other pool


class Contender(NamedTuple):
    run: Callable[[int], Any]  # given the number of the turn, so that it can rotate through inputs
    error: Callable[[], float] | None = None  # makes the first call, and compares its result


class Skip(Exception):
    """Raised in place of a contender, with the reason to show."""


@dataclass
class Result:
    suite: str
    case: str
    size: int  # parameters, tensors or tokens: what the suite varies
    contender: str
    seconds: float | None = None  # the median
    spread: float | None = None  # between the quartiles, over the median
    error: float | None = None
    value: float | None = None  # of something other than time, as the suite's name says
    note: str = ""


def on_numba(contender: Contender) -> Contender:
    """The same calls of ours, on the "numba" backend."""

    def switched(function: Callable[..., Any], *arguments: Any) -> Any:
        before = get_backend()
        set_backend("numba")
        try:
            return function(*arguments)
        finally:
            set_backend(before)

    return Contender(*(function and partial(switched, function) for function in contender))  # type: ignore[arg-type]


def with_numba(
    entrants: Mapping[str, Callable[[], Contender]],
) -> dict[str, Callable[[], Contender]]:
    return {OURS: entrants[OURS], ON_NUMBA: lambda: on_numba(entrants[OURS]()), **entrants}


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The median over rows of the relative L2 error: one token routed otherwise does not count."""
    difference = (result.double().reshape(expected.shape) - expected).norm(dim=-1)
    return float((difference / expected.norm(dim=-1)).median())


def race(
    suite: str,
    case: str,
    size: int,
    entrants: Mapping[str, Callable[[], Contender]],
    seconds: float,
) -> list[Result]:
    """Time each entrant for about `seconds` in all, and three times.

    Once is enough for a call of 10 s, or for a peer that takes a second and is well behind another.
    """
    results = {name: Result(suite, case, size, name) for name in entrants}
    contenders, costs, turn = {}, {}, 0
    for name, build in entrants.items():
        try:
            contenders[name] = contender = build()
        except (Skip, ImportError) as reason:
            results[name].note = f"skipped: {reason}"
            continue
        if contender.error:
            results[name].error = contender.error()
        else:
            contender.run(0)
        start = time.perf_counter()
        contender.run(1)
        costs[name] = time.perf_counter() - start

    # A turn repeats a quick contender, as a training or decoding loop would.
    rounds = int(np.clip(seconds / min(costs.values(), default=1), 3, 25))
    times = {name: [cost] * (cost > 1) for name, cost in costs.items()}  # too dear to throw away
    peers = {name: cost for name, cost in costs.items() if not name.startswith((OURS, LIMIT))}
    for name, cost in peers.items():
        if cost > max(1, 1.3 * min(peers.values())):
            del contenders[name]
    for _ in range(rounds):
        for name, contender in contenders.items():
            if ON_NUMBA in contenders:
                time.sleep(SETTLE_SECONDS)
            if (
                len(times[name]) >= (1 if costs[name] > 10 else 3)
                and sum(times[name]) > 2 * seconds
            ):
                continue
            for _ in range(int(np.clip(seconds / rounds / costs[name], 1, 200))):
                turn += 1
                start = time.perf_counter()
                contender.run(turn)
                times[name].append(time.perf_counter() - start)
    for name, samples in times.items():
        low, median, high = np.percentile(samples, [25, 50, 75]).tolist()
        results[name].seconds, results[name].spread = median, (high - low) / median

    # Of several probes of the limit, the fastest is the limit.
    limits = sorted(
        (r for r in results.values() if r.contender.startswith(LIMIT)), key=lambda r: r.seconds or 0
    )
    for limit in limits[:1]:
        limit.note, limit.contender = limit.contender.removeprefix(LIMIT).strip(), LIMIT
    return [result for result in results.values() if result not in limits[1:]]
