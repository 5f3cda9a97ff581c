import os
import signal

# Threads that spin while they wait would starve the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

import numbakern
from numbakern.runtime import stalls, threads

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
_SHARED = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("ci", max_examples=60, derandomize=True, **_SHARED)
settings.register_profile("brief", max_examples=20, derandomize=True, **_SHARED)
settings.register_profile("long", max_examples=1500, **_SHARED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "numba"], scope="module")
def backend(request):
    before = numbakern.get_backend()
    numbakern.set_backend(request.param)
    # Small calls too go to the backend's threads, however busy the machine is.
    usual = threads.settings[threads.MIN_WORK], stalls.record[stalls.MAX_REST]
    threads.settings[threads.MIN_WORK] = stalls.record[stalls.MAX_REST] = 0
    yield
    threads.settings[threads.MIN_WORK], stalls.record[stalls.MAX_REST] = usual
    numbakern.set_backend(before)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def native_calls(monkeypatch):
    from numbakern import decoder

    calls, real = [], decoder.Decoder.__call__
    monkeypatch.setattr(
        decoder.Decoder,
        "__call__",
        lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs),
    )
    return calls
