"""Finds the best configs for one call of an op, one kernel at a time."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._kernel import workers
from jax_fused._kernel.primitive import calls_of
from jax_fused._op.compare import differs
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
        self._compile_ahead([best | {name: dict(fields)} for fields in candidates])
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

    def _compile_ahead(self, trials: Sequence[Changes]) -> None:
        calls = []
        for trial in trials if self._backend.launcher == "native" else ():
            with contextlib.suppress(Exception):  # Its own turn reports it.
                calls += calls_of(self._function(trial), self._arrays)
        workers.compile_ahead(calls, self._backend.target)

    def _lowered(self, changes: Changes, poisons: bool = False) -> Any:
        return jax.jit(self._function(changes, poisons)).lower(self._arrays)

    def _function(self, changes: Changes, poisons: bool = False) -> Callable[[Arrays], Arrays]:
        settings = dataclasses.replace(
            self._backend.settings, recorder=None, poison_outputs=poisons
        )
        backend = dataclasses.replace(
            self._backend, settings=settings, candidates_seen=self._candidates
        )
        return self._op.untuned(backend.with_changes(changes))

    def _timed(self, programs: dict[str, Any]) -> dict[str, float]:
        compiled = {name: program.compile() for name, program in programs.items()}
        return timing.device_milliseconds(compiled, (self._arrays,), rounds=3)

    def _wrong_result(self, changes: Changes, expected: Arrays) -> str | None:
        program = self._lowered(changes, poisons=True).compile()
        # Float32 products may have TF32's digits, which are those of float16.
        arrays = [jnp.float16(0), *self._arrays.values(), *expected.values()]
        floats = (x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.floating))
        limit = 2 * max(float(jnp.finfo(x).eps) for x in floats if x.itemsize > 1)
        for _ in range(_RUNS):
            actual, rule = program(self._arrays), self._op.rule
            for result in rule.results:
                if differs(result, actual, expected, limit):
                    return result.name
        return None

    def _reject(self, label: str, reason: str) -> None:
        self._rejected.append(f"{label} {reason}")
        _say(f"  It {reason}")


def _say(text: str) -> None:
    print(f"  {text}", file=sys.stderr)
