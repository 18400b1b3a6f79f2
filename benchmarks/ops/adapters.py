"""Sweeps each kind of adapter over sizes: the default, the kernels, XLA and the bare matmul."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax

import jax_fused
from harness import workers
from harness.case import Arrays, Case, normal
from harness.measure import checked_error
from harness.passes import both, compiled_reference, forward, widened
from harness.suite import Row, Suite, markdown, table
from jax_fused._tune.timing import device_milliseconds
from ops.adapter_cases import KINDS, adapter_case

HEADER = """\
| Case | Shape | Pass | Default, µs | Kernels, µs | Best XLA | XLA, µs | Bare, µs | Speed-up |
|---|---|---|--:|--:|---|--:|--:|--:|"""
TOKENS = (1, 16, 64, 128, 256, 300, 640, 1024, 1300, 8192, 32768)
SHAPES = ((4096, 4096, 16), (4096, 14336, 64), (576, 1536, 8), (18944, 3584, 32))
_POINTS_AT_ONCE = 44
_TUNING = {"xla_gpu_autotune_level": 3}  # Level 4 also compares results, which `_check` does.
_CHECKS_AT_ONCE = 6  # The largest take several GiB each.


class Point(NamedTuple):
    """One row of the table. Unlike a case, it can be sent to another process."""

    kind: str
    sizes: tuple[int, int, int, int]  # Tokens, inputs, outputs and rank.
    is_training: bool

    @property
    def case(self) -> Case:
        return adapter_case(self.kind, *self.sizes)

    @property
    def passes(self) -> str:
        return "both" if self.is_training else "forward"

    def __str__(self) -> str:
        return f"{self.case.name}, {self.case.shape}, {self.passes}"

    def inputs(self) -> tuple[Arrays, jax.Array, jax.Array]:
        """The case's arrays, a cotangent, and the base in bfloat16."""
        arrays = self.case.make_inputs()
        w = arrays["w"]
        w = w if isinstance(w, jax.Array) else w.dequantize("bfloat16")
        return arrays, normal(99, len(arrays["x"]), w.shape[1]), w

    def run(self, function: Callable, arrays: Arrays, d_out: jax.Array, _: Any = None) -> Any:
        if not self.is_training:
            return forward(function, arrays)
        return both([name for name in self.case.trained if name in arrays], function, arrays, d_out)

    def ways(self, has_gpu: bool) -> dict[str, Callable]:
        ways = {"default": self.case.ours, **self.case.variants}
        if has_gpu:
            ways["kernels"] = functools.partial(self.case.ours, implementation="triton")

        def bare(arrays: Arrays, d_out: jax.Array, w: jax.Array) -> Any:
            return self.run(lambda x: x @ w, {"x": arrays["x"]}, d_out)

        return {way: functools.partial(self.run, f) for way, f in ways.items()} | {"bare": bare}


def exported(target: str, point: Point) -> dict[str, bytearray]:
    types = jax.eval_shape(point.inputs)
    return {
        way: jax_fused.export(jax.jit(function), target=target)(*types).serialize()
        for way, function in point.ways(has_gpu=True).items()
    }


def _compiled(point: Point, ways: dict[str, Callable]) -> dict[str, Callable]:
    types = jax.eval_shape(point.inputs)
    programs = {way: jax.jit(f).lower(*types).compile(_TUNING) for way, f in ways.items()}
    return programs | {"exact": compiled_reference(point.case, point.run, *types[:2])}


def _ways_of(points: Sequence[Point]) -> Generator[dict[str, Callable], None, None]:
    """Other processes compile our kernels ahead. A busy host does not change a device's times."""
    if not (target := workers.local_architecture()):
        yield from (point.ways(has_gpu=False) for point in points)
        return
    jax_fused.register()
    with workers.processes() as pool:
        for stored in pool.map(functools.partial(exported, target), points):
            yield {way: jax.export.deserialize(x).call for way, x in stored.items()}


def _measure(points: Sequence[Point], small: bool) -> Iterator[list[Row]]:
    """A batch is compiled before it is timed, since XLA runs on the GPU to choose its kernels."""
    with contextlib.closing(_ways_of(points)) as ways:
        for start in range(0, len(points), _POINTS_AT_ONCE):
            batch = points[start : start + _POINTS_AT_ONCE]
            programs = workers.in_threads(_compiled, batch, ways)
            workers.in_threads(_check, batch, programs, most=_CHECKS_AT_ONCE)
            yield from ([row] for row in map(_timed, batch, programs))


def _check(point: Point, programs: dict[str, Callable]) -> None:
    inputs = point.inputs()
    expected = programs.pop("exact")(*widened(inputs[:2]))
    for way in programs.keys() - {"bare"}:
        checked_error(f"{point}, {way}", programs[way](*inputs), expected)


def _timed(point: Point, programs: dict[str, Callable]) -> Row:
    case, inputs = point.case, point.inputs()
    us = {way: 1e3 * ms for way, ms in device_milliseconds(programs, inputs, rounds=3).items()}
    best = min(case.variants, key=us.__getitem__)
    row = {"case": case.name, "shape": case.shape, "kind": point.kind, "sizes": point.sizes}
    return row | {"pass": point.passes, "us": us, "best": best}


def cells(row: Row) -> list[Any]:
    us, best = row["us"], row["best"]
    shown = {way: f"{time:.1f}" for way, time in us.items()}
    times = shown["default"], shown.get("kernels", ""), best, shown[best], shown["bare"]
    return [row["case"], row["shape"], row["pass"], *times, f"{us[best] / us['default']:.2f}x"]


def _jobs(small: bool) -> dict[str, Point]:
    tokens, shapes = ([16], [(64, 48, 4)]) if small else (TOKENS, SHAPES)
    every = itertools.product(KINDS, shapes, tokens, (False, True))
    points = (Point(kind, (rows, *shape), trains) for kind, shape, rows, trains in every)
    return {str(point): point for point in points}


def _speed_up(row: Row) -> float:
    return row["us"][row["best"]] / row["us"]["default"]


def _at_model_sizes(rows: Sequence[Row]) -> str:
    shown = {("LoRA", 8192), ("DoRA", 8192), ("LoRA on int8", 16)}
    chosen = (x for x in rows if (x["kind"], x["sizes"][0]) in shown and x["sizes"][1] == 4096)
    return markdown(HEADER, map(cells, chosen))


def _lora_by_tokens(rows: Sequence[Row]) -> str:
    forward = [x for x in rows if (x["kind"], x["pass"]) == ("LoRA", "forward")]
    tokens = dict.fromkeys(x["sizes"][0] for x in forward)
    header = f"| K, N, rank | {' | '.join(map(str, tokens))} |\n|---|{'--:|' * len(tokens)}"
    shapes = itertools.groupby(forward, lambda x: ", ".join(map(str, x["sizes"][1:])))
    return markdown(header, ([k, *(f"{_speed_up(x):.2f}" for x in own)] for k, own in shapes))


def _range_of_each_kind(rows: Sequence[Row]) -> str:
    def line(kind: str, own: list[Row]) -> list[Any]:
        worst, best = min(own, key=_speed_up), max(own, key=_speed_up)
        losses = f"{sum(_speed_up(x) < 0.97 for x in own)} of {len(own)}"
        where = f"{worst['shape']}, {worst['pass']}"
        return [kind, f"{_speed_up(best):.2f}x", f"{_speed_up(worst):.2f}x", where, losses]

    header = "| Kind | Highest | Lowest | Lowest at | Over 3% slower |\n|---|--:|--:|---|--:|"
    kinds = itertools.groupby(rows, lambda x: x["kind"])
    return markdown(header, (line(kind, list(own)) for kind, own in kinds))


_SUMMARIES = (_at_model_sizes, _lora_by_tokens, _range_of_each_kind)
SUITE = Suite("adapters", _jobs, _measure, table(HEADER, cells), _SUMMARIES)
