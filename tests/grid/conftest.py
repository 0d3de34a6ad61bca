import contextlib

import pytest


@pytest.fixture
def pretend_clock(monkeypatch):
    """The pretend card's times do not depend on the machine, so it need not wait for whoever is timing there."""
    monkeypatch.setattr("bitwatch.probes.runtimes.timing.host_lock", contextlib.nullcontext)
