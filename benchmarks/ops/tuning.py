"""How near `tune` comes to hand-tuned tiles, from those of a card with little shared memory."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

import jax_fused
from harness.case import Case, normal
from harness.measure import checked_error
from harness.passes import both
from harness.suite import Row, Suite, each, table
from jax_fused._kernel.kernel import Kernel
from jax_fused._runtime.settings import (
    Backend,
    current_settings,
    override_settings,
    use_tuning_file,
)
from jax_fused._runtime.targets import TARGETS
from jax_fused._tune.timing import device_milliseconds
from ops.adapter_cases import adapter_case
from ops.attention_cases import attention_case
from ops.scan_cases import ssd_case

HEADER = """\
| Case | Shape | Hand-tuned, ms | Small card's tiles, ms | Tuned, ms | Tuned / hand-tuned |
|---|---|--:|--:|--:|--:|"""


@contextlib.contextmanager
def _as_on_a_small_card() -> Iterator[None]:
    """Only the heuristics see it. Nothing is tuned at first, and nothing is kept."""
    config, before = Kernel.config, current_settings().tuning_file

    def for_small_card(kernel: Kernel, backend: Backend, *problem: Any) -> Any:
        target = dataclasses.replace(TARGETS["sm_86"], sms=backend.target.sms)
        return config(kernel, dataclasses.replace(backend, target=target), *problem)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAX_FUSED_TUNING_FILE=f"{folder}/tuning.json"),
        mock.patch.object(Kernel, "config", for_small_card),
    ):
        use_tuning_file(None)
        try:
            yield
        finally:
            use_tuning_file(before)


def measure(case: Case) -> Iterator[Row]:
    arrays, has_gpu = case.make_inputs(), jax.default_backend() == "gpu"
    inputs = arrays, normal(99, *jax.eval_shape(case.ours, **arrays).shape)

    def ours(**arrays: jax.Array) -> jax.Array:
        with override_settings(portable_only=True):
            return case.ours(**arrays, implementation="triton" if has_gpu else "interpret")

    def fresh() -> Any:
        jax.clear_caches()  # They cannot see that the heuristics change.
        return jax.jit(functools.partial(both, case.trained, ours))

    programs = {"hand-tuned": fresh().lower(*inputs).compile()}
    with _as_on_a_small_card():
        programs["small"] = fresh().lower(*inputs).compile()
        reports = jax_fused.tune(fresh(), *inputs)
        programs["tuned"] = fresh().lower(*inputs).compile()
    checked_error(case.name, programs["tuned"](*inputs), programs["hand-tuned"](*inputs))
    row = {"case": case.name, "shape": case.shape, "changes": [x["changes"] for x in reports]}
    yield row | {"ms": device_milliseconds(programs, inputs, rounds=5)}


def cells(row: Row) -> list[Any]:
    ms = row["ms"]
    times = (f"{ms[way]:.3f}" for way in ("hand-tuned", "small", "tuned"))
    return [row["case"], row["shape"], *times, f"{ms['tuned'] / ms['hand-tuned']:.2f}"]


def _jobs(small: bool) -> dict[str, Case]:
    cases = [
        attention_case("llama", (1, 4096, 4096, 32, 8, 128)),
        adapter_case("LoRA", 4096, 4096, 4096, 16),
        ssd_case(4, 4096, 64, 64, 128),
    ]
    return {x.name: x for x in ([adapter_case("LoRA", 72, 16, 16, 4)] if small else cases)}


SUITE = Suite("tuning", _jobs, each(measure), table(HEADER, cells))
