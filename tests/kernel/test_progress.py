import logging
import threading

from jax_fused._kernel import progress


def test_a_short_wait_is_silent_and_a_long_one_names_its_kernel(monkeypatch, caplog):
    with progress.Progress().compiling("quick", "sm_90"):
        pass
    assert caplog.messages == []

    monkeypatch.setattr(progress, "_PATIENCE", 0.05)
    said, counter = threading.Event(), progress.Progress()
    monkeypatch.setattr(logging.getLogger("jax_fused"), "filters", [lambda _: not said.set()])
    with counter.compiling("quick", "sm_90"):
        pass
    said.clear()
    with counter.compiling("slow", "gfx942"):
        assert said.wait(60)
    assert caplog.messages[-1].startswith("jax_fused is compiling slow for gfx942: kernel 2 of")
