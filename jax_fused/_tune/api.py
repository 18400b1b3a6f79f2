"""Runs a function once to see its ops' calls, and then tunes each of them alone."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_fused._op.op import Op
from jax_fused._op.rule import Arrays
from jax_fused._runtime import tuning
from jax_fused._runtime.settings import Backend, override_settings, use_tuning_file
from jax_fused._runtime.tracing import wait_for_devices
from jax_fused._tune.search import Search


def tune(f: Callable[..., Any], *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Times configs for each kernel that `f(*args, **kwargs)` launches, and stores the best.

    `f` runs once. Each distinct call of an op is then timed alone, on the values that it had. A
    config is kept only if it gives the heuristic's numbers. Where the default chooses between a
    kernel and XLA, both are timed. Progress goes to standard error.

    The winners go into the file that JAX_FUSED_TUNING_FILE names, by default
    `~/.config/jax_fused/tuning.json`. This process and later ones use them, for the same shapes
    and options on the same kind of GPU.

    Returns:
      For each call, a dict with its description as `call`, the heuristic's time as `default_ms`,
      the best as `tuned_ms`, the `changes` that gave it, and a sentence for each config that was
      `rejected`.
    """
    recorder = _Recorder()
    with override_settings(recorder=recorder.record):
        results = f(*args, **kwargs)
    jax.block_until_ready(results)
    wait_for_devices()
    calls, recorder.calls = recorder.calls, {}  # JAX's caches keep the recorder.
    if not calls:
        raise ValueError(
            "f ran no kernel that can be tuned. It must call an op of jax_fused on a GPU, without "
            "sharded time, and must not be compiled ahead or exported."
        )
    _, backend, _ = next(iter(calls.values()))
    tuning.store(backend.target, {})  # A file that cannot be written fails before the work.
    reports = []
    for i, (call, (op, backend, arrays)) in enumerate(calls.items(), 1):
        print(f"Tuning {i} of {len(calls)}: {call}", file=sys.stderr)
        with jax.set_mesh(None):  # One shard, on one device.
            report = Search(op, backend, jax.device_put(arrays)).run()
        use_tuning_file(tuning.store(backend.target, {call: report["changes"]}))
        reports.append({"call": call, **report})
    return reports


@dataclasses.dataclass(eq=False)
class _Recorder:
    """Keeps the first operands of each distinct call, on the host."""

    calls: dict[str, tuple[Op, Backend, dict[str, np.ndarray]]] = dataclasses.field(
        default_factory=dict
    )

    def record(self, call: str, op: Op, backend: Backend, arrays: Arrays) -> None:
        if backend.target.device_kind is None:
            raise ValueError("tune times this host's GPU. Call it outside compile_for.")
        if op.rule.time_shards.count > 1:  # It cannot run without the other shards.
            print(f"Not tuned, since its time is sharded: {call}", file=sys.stderr)
            return

        def keep(values: Arrays) -> None:
            if call not in self.calls:
                self.calls[call] = op, backend, jax.tree.map(np.array, values)

        jax.debug.callback(keep, arrays)
