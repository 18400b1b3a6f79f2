"""What it costs to trace and lower, with the kernel cache cold and warm. It needs no GPU."""

import concurrent.futures
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

import jax_fused
from harness.case import Arrays, Case
from harness.suite import Row, Suite, each, table
from ops import cases

LAYERS = 32
WARM_RUNS = 5
HEADER = """\
| Program, forward and backward | Binaries | Cold, s | Warm, s |
|---|--:|--:|--:|"""


def _one_of_each(small: bool) -> dict[str, Case]:
    found = cases.small() if small else cases.full_size()
    return {case.name.split(",")[0]: case for case in reversed(list(found)) if case.trained}


def _model(chosen: list[Case], layers: int) -> tuple[Callable, Any]:
    """Unrolled, with arrays of its own for each layer."""

    def loss(stack: list[list[Arrays]]) -> jax.Array:
        outputs = (case.ours(**x) for layer in stack for case, x in zip(chosen, layer, strict=True))
        return sum(out.astype("float32").sum() for out in outputs)

    return jax.value_and_grad(loss), [[jax.eval_shape(x.make_inputs) for x in chosen]] * layers


def images_in(lowered: jax.stages.Lowered) -> set[str]:
    return set(re.findall(r'\bimage = "(.*?)"', lowered.as_text()))


def _lower(names: list[str], layers: int, small: bool, cache: str) -> dict[str, float]:
    """Runs in a fresh process, so that the time has every import that lowering needs."""
    os.environ["TRITON_CACHE_DIR"] = cache
    jax.config.update("jax_platforms", "cpu")
    function, arguments = _model([_one_of_each(small)[name] for name in names], layers)
    jax.jit(lambda x: x + 1).lower(1.0)  # JAX's own start-up is not the op's.
    start = time.perf_counter()
    with jax_fused.compile_for("sm_90"):
        traced = jax.jit(function).trace(arguments)
    lowered = traced.lower(lowering_platforms=("cuda",))
    return {"seconds": time.perf_counter() - start, "binaries": len(images_in(lowered))}


def in_fresh_process(function: Callable, *arguments: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def measure(program: str, names: list[str], layers: int, small: bool) -> Row:
    with tempfile.TemporaryDirectory() as cache:
        cold = in_fresh_process(_lower, names, layers, small, cache)
        runs = range(1 if small else WARM_RUNS)
        warm = [in_fresh_process(_lower, names, layers, small, cache)["seconds"] for _ in runs]
    return {"program": program, **cold, "warm_seconds": statistics.median(warm)}


def cells(row: Row) -> list[Any]:
    times = f"{row['seconds']:.1f}", f"{row['warm_seconds']:.3f}"
    return [row["program"], row["binaries"], *times]


def _jobs(small: bool) -> dict[str, tuple]:
    names = sorted(_one_of_each(small), key=str.lower)
    programs = {name: ([name], 1) for name in names} | {f"{LAYERS} layers": (names, LAYERS)}
    return {program: (program, *x, small) for program, x in programs.items()}


SUITE = Suite(
    "lowering", _jobs, each(lambda x: [measure(*x)]), table(HEADER, cells), needs_gpu=False
)
