"""Collects when and where each program ran, and writes it in the JSON format of Chrome's traces."""

import collections
import contextlib
import functools
import heapq
import json
import os
import pathlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_fused._runtime.releases import warn_once
from jax_fused._runtime.settings import override_settings

# What a traced kernel writes for each program. A persistent one launches fewer than there are rows.
ROW = np.dtype([(name, np.int64) for name in ("start", "end", "unit", "programs")])


class _Launch(NamedTuple):
    kernel: str
    rows: np.ndarray
    tick_ns: int


_one_trace = threading.Lock()
_launches: dict[int, list[_Launch]] | None = None  # By shard, while a trace is open.


@contextlib.contextmanager
def trace_programs(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records the start, end and compute unit of every program that the block's kernels run.

    A program is one block of a kernel's grid. The file at `path` opens in Perfetto:

        with jax_fused.trace_programs("trace.json"):
            jax.jit(f)(x)

    Functions are compiled again for it, and the host waits for each launch, so the gaps between
    kernels are not typical. Mesh axes must be Explicit or inside `shard_map`. With the interpreter
    on a CPU, keep the results until the block ends.
    """
    global _launches
    with open(path, "a"):  # Fail before the work, and keep an earlier trace until there is another.
        pass
    if not _one_trace.acquire(blocking=False):
        raise RuntimeError("trace_programs is already open in this process. Close that one first.")
    try:
        wait_for_devices()  # A block that raised may have left launches behind.
        launches = _launches = collections.defaultdict(list)
        with override_settings(traces=True):
            yield
        wait_for_devices()
    finally:
        _launches = None
        _one_trace.release()
    events = [event for shard in sorted(launches) for event in _events(shard, launches[shard])]
    pathlib.Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
    if not events:
        warnings.warn(f"{path} is empty: no kernel was traced in the block.", stacklevel=3)


def wait_for_devices() -> None:
    """A GPU runs its work in order. A CPU does not, so only its results can be waited for."""
    with jax.set_mesh(None):
        jax.block_until_ready([jax.device_put(0, device) + 0 for device in jax.local_devices()])
    for array in jax.live_arrays("cpu"):
        with contextlib.suppress(RuntimeError):  # Its owner will hear of it.
            array.block_until_ready()


def collect(kernel: str, timeline: jax.Array, tick_ns: int) -> None:
    """Sends a launch's rows, as 32-bit words, to the trace that is open when it runs."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    shard = jax.lax.axis_index(axes) if axes else 0
    jax.debug.callback(functools.partial(_receive, kernel, tick_ns), timeline, shard)


def _receive(kernel: str, tick_ns: int, timeline: Any, shard: Any) -> None:
    if (launches := _launches) is None:
        warn_once(f"A launch of {kernel} is in no trace: it ran after trace_programs had closed.")
        return
    rows = np.asarray(timeline).view(ROW).ravel()
    launches[int(shard)].append(_Launch(kernel, rows[: rows[0]["programs"]].copy(), tick_ns))


def _events(shard: int, launches: list[_Launch]) -> Iterator[dict[str, Any]]:
    """Each device has its own clock, so each starts at 0."""
    origin = min(int(launch.rows["start"].min()) for launch in launches)
    placed = [list(_places(launch.rows)) for launch in launches]
    used = sorted({place for programs in placed for _, place in programs})
    tracks = {place: number + 1 for number, place in enumerate(used)}
    for number, (kernel, rows, tick_ns) in enumerate(launches):
        for program, place in placed[number]:
            start, end, unit, _ = rows[program].item()
            yield {
                "ph": "X",
                "name": kernel,
                "pid": shard + 1,
                "tid": tracks[place],
                "ts": (start - origin) * tick_ns / 1e3,
                "dur": (end - start) * tick_ns / 1e3,
                "args": {"launch": number, "program": program, "unit": unit},
            }
    named = {"ph": "M", "pid": shard + 1}
    yield named | {"name": "process_name", "args": {"name": f"shard {shard}"}}
    for (unit, slot), track in tracks.items():
        name = f"unit {'?' if unit < 0 else f'{unit:03}'}, slot {slot:02}"
        yield named | {"name": "thread_name", "tid": track, "args": {"name": name}}


def _places(rows: np.ndarray) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each program's unit and slot. A unit runs several at once, but a track must not overlap."""
    ends_by_unit: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    for program in np.argsort(rows["start"], kind="stable").tolist():
        start, end, unit, _ = rows[program].item()
        ends = ends_by_unit[unit]
        slot = heapq.heappop(ends)[1] if ends and ends[0][0] < start else len(ends)
        heapq.heappush(ends, (end, slot))
        yield program, (unit, slot)
