"""Finds the best configs for one call of an op, one kernel at a time."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._op.op import Op
from jax_fused._op.rule import Arrays
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.tuning import Changes
from jax_fused._tune import timing

_GAIN = 0.98  # Of the best time so far. A smaller gain may be noise.
_RUNS = 3  # A race may show in only some.


class Search:
    def __init__(self, op: Op, backend: Backend, arrays: Arrays) -> None:
        self._op, self._backend, self._arrays = op, backend, arrays
        self._candidates: dict[str, Sequence[Mapping[str, Any]]] = {}  # Tracing fills it.
        self._rejected: list[str] = []

    def run(self) -> dict[str, Any]:
        best: Changes = {}
        expected, settled = self._lowered(best, poisons=True).compile()(self._arrays), set()
        # A choice of a kernel over XLA comes first, and brings that kernel's own candidates.
        while name := next(
            (x for x, own in self._candidates.items() if own and x not in settled), None
        ):
            settled.add(name)
            best = self._best_for(name, best, expected)
        ways = {"default": {}, "tuned": best} if best else {"default": best}
        times = self._timed({way: self._lowered(x) for way, x in ways.items()})
        if not best or times["tuned"] > _GAIN * times["default"]:
            best, times["tuned"] = {}, times["default"]
        _say(f"{times['default']:.4f} ms to {times['tuned']:.4f} ms, with {best or 'no change'}")
        return {
            **{"default_ms": times["default"], "tuned_ms": times["tuned"]},
            **{"changes": best, "rejected": self._rejected},
        }

    def _best_for(self, name: str, best: Changes, expected: Arrays) -> Changes:
        current, candidates = self._lowered(best), self._candidates[name]
        trials, programs, texts = {"": best}, {"": current}, {current.as_text()}
        for i, fields in enumerate(candidates, 1):
            label, trial = f"{name} with {dict(fields)}", best | {name: dict(fields)}
            _say(f"{label} ({i} of {len(candidates)})")
            try:
                lowered = self._lowered(trial)
            except Exception as error:  # Such as a tile that does not fit this GPU.
                self._reject(label, f"cannot be built: {str(error).strip()[-200:]}")
                continue
            if (text := lowered.as_text()) in texts:
                continue
            texts.add(text)
            if wrong := self._wrong_result(trial, expected):
                self._reject(label, f"gives other numbers for {wrong}")
                continue
            trials[label], programs[label] = trial, lowered
        if len(programs) == 1:
            return best
        times = self._timed(programs)
        times[""] *= _GAIN
        return trials[min(times, key=times.__getitem__)]

    def _lowered(self, changes: Changes, poisons: bool = False) -> Any:
        settings = dataclasses.replace(
            self._backend.settings, recorder=None, poison_outputs=poisons
        )
        backend = dataclasses.replace(
            self._backend, settings=settings, candidates_seen=self._candidates
        )
        return jax.jit(self._op.untuned(backend.with_changes(changes))).lower(self._arrays)

    def _timed(self, programs: dict[str, Any]) -> dict[str, float]:
        compiled = {name: program.compile() for name, program in programs.items()}
        return timing.device_milliseconds(compiled, (self._arrays,), rounds=3)

    def _wrong_result(self, changes: Changes, expected: Arrays) -> str | None:
        program = self._lowered(changes, poisons=True).compile()
        # Float32 products may have TF32's digits, which are those of float16.
        arrays = [jnp.float16(0), *self._arrays.values(), *expected.values()]
        floats = (x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.floating))
        limit = 2 * max(float(jnp.finfo(x).eps) for x in floats if x.itemsize > 1)
        outputs = [expected[x.name] for x in self._op.rule.results if x.is_output]
        for _ in range(_RUNS):
            actual = program(self._arrays)
            for result in self._op.rule.results:
                own = expected[result.name]
                # A residual may be an output's rounding error, which has that output's scale.
                alike = [x for x in outputs if x.shape == own.shape and not result.is_output]
                if not _is_close(actual[result.name], own, [own, *alike], limit):
                    return result.name
        return None

    def _reject(self, label: str, reason: str) -> None:
        self._rejected.append(f"{label} {reason}")
        _say(f"  It {reason}")


@jax.jit
def _is_close(actual: jax.Array, expected: jax.Array, scales: list, limit: float) -> jax.Array:
    """In the L2 norm and in the worst entry. Entries that are not finite must be the same."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    is_same = (actual == expected) | (jnp.isnan(actual) & jnp.isnan(expected))
    errors = jnp.where(is_same, 0, actual - expected)
    sizes = [jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32) for x in scales]

    def is_within(order: float) -> jax.Array:
        error, *norms = (jnp.linalg.norm(x.ravel(), order) for x in (errors, *sizes))
        return error <= limit * jnp.max(jnp.stack(norms))

    return is_within(2) & is_within(jnp.inf)


def _say(text: str) -> None:
    print(f"  {text}", file=sys.stderr)
