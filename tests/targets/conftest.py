import dataclasses

import pytest

from jax_fused._runtime.targets import TARGETS


@pytest.fixture(autouse=True)
def with_enough_sms(monkeypatch):
    """A Jetson has so few that cases would not split their work, and would miss those kernels."""
    for name, target in TARGETS.items():
        monkeypatch.setitem(TARGETS, name, dataclasses.replace(target, sms=max(target.sms, 48)))
