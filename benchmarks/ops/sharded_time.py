"""One device's memory for both passes, as time is split over more. It compiles for CPU devices."""

import functools
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from harness.case import Case
from harness.measure import bytes_on_a_device
from harness.passes import both, widened
from harness.suite import Row, Suite, each, table
from ops import scan_cases
from ops.attention_cases import attention_case

COUNTS = (1, 2, 4, 8)
HEADER = f"| Case | Shape | {' | '.join(f'{x}, MiB' for x in COUNTS)} |\n|---|---|{'--:|' * 4}"


def _bytes(case: Case, count: int) -> int:
    """In float32, since the interpreter would keep a wide copy of each bfloat16 array."""
    mesh = jax.make_mesh((count,), ("time",), devices=jax.devices("cpu")[:count])

    def sharded(x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, P(None, "time") if x.ndim > 2 and count > 1 else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    arrays = jax.tree.map(sharded, jax.eval_shape(lambda: widened(case.make_inputs())))
    ours = functools.partial(case.ours, implementation="interpret")
    run = jax.jit(functools.partial(both, case.trained, ours))
    return bytes_on_a_device(run.lower(arrays, arrays[case.trained[0]]).compile())


def measure(case: Case) -> Row:
    return {
        "case": case.name,
        "shape": case.shape,
        "mib": [_bytes(case, x) / 2**20 for x in COUNTS],
    }


def cells(row: Row) -> list[Any]:
    return [row["case"], row["shape"], *(f"{x:.0f}" for x in row["mib"])]


def _jobs(small: bool) -> dict[str, Case]:
    length = 2048 if small else 65536
    every = [
        attention_case("causal", (1, length, length, 32, 8, 128)),
        scan_cases.scan_case("long", 1, length, 2048),
        scan_cases.ssd_case(1, length, 64, 64, 128),
        scan_cases.convolution_case(1, length, 4096),
    ]
    return {case.name: case for case in every}


SUITE = Suite(
    "sharded-time", _jobs, each(lambda x: [measure(x)]), table(HEADER, cells), needs_gpu=False
)
