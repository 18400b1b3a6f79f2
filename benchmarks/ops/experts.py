"""Times the grouped matmul beside its peers, and the layer of experts against the GPU's limits."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.case import Arrays, Case, normal
from harness.measure import bytes_on_a_device, checked_error, copy_bytes_per_microsecond
from harness.passes import both, compiled, compiled_reference, forward, widened
from harness.suite import Row, Suite, compiled_first, table
from jax_fused._tune.timing import device_milliseconds, median_milliseconds
from ops.expert_cases import Sizes, grouped_case, jla_matmul, layer_case, torch_pass

HEADER = """\
| Case | Shape | Pass | Ours, ms | Rate | Scratch, MiB | Peak, MiB | Others, ms |
|---|---|---|--:|--:|--:|--:|---|"""
_FEW_TOKENS = 16
_CHECKED_TOKENS = 16384  # Beyond these, the reference would not fit.


def _operations(case: Case, arrays: Arrays, is_training: bool) -> int:
    """Of the base's matmuls alone."""
    bases = [name for name in ("w", "gate_up", "down") if name in arrays]
    rows = arrays["expert_ids"].size if "expert_ids" in arrays else arrays["x"].shape[0]
    passes = 1 + is_training * (1 + (bases[0] in case.trained))
    return 2 * passes * rows * sum(arrays[name][0].size for name in bases)


def _last_tokens(case: Case, tree: Any) -> Any:
    """Of inputs or results. A weight's gradient is a sum over all tokens, and is left as it is."""
    if "tokens" not in case.shape:
        return tree
    return jax.tree.map(lambda x: x[-_CHECKED_TOKENS:] if x.ndim == 2 else x, tree)


def _others(case: Case, run: Callable, types: tuple) -> dict[str, Callable]:
    if "a" in case.trained:
        bare = run if run is forward else functools.partial(both, ["x"])
        return {"no adapter": compiled(bare, lambda a, b, **arrays: case.ours(**arrays), *types)}
    jla = jla_matmul() if "w" in case.trained and jax.default_backend() == "gpu" else None
    return {"JLA": compiled(run, jla, *types)} if jla else {}


def _prepare(job: tuple[Case, bool]) -> Iterator[Row]:
    case, is_training = job
    run = functools.partial(both, case.trained) if is_training else forward

    def make_inputs() -> tuple:
        arrays = case.make_inputs()
        return arrays, *[normal(99, *jax.eval_shape(case.ours, **arrays).shape)] * is_training

    types = jax.eval_shape(make_inputs)
    ours, others = compiled(run, case.ours, *types), _others(case, run, types)
    last = jax.eval_shape(functools.partial(_last_tokens, case), types)
    reference = compiled_reference(case, run, *last)

    def measure() -> Iterator[Row]:
        inputs, name = make_inputs(), f"{case.name}, {case.shape}"
        calls = {k: functools.partial(x, *inputs) for k, x in ({"ours": ours} | others).items()}
        actual = _last_tokens(case, calls["ours"]())
        expected = reference(*widened(_last_tokens(case, inputs)))
        if last != types:
            actual, expected = (
                [x for x in jax.tree.leaves(side) if x.ndim == 2] for side in (actual, expected)
            )
        checked_error(name, actual, expected)
        if "JLA" in calls:
            checked_error(f"{name}, JLA", calls["JLA"](), expected)
        if "w" in case.trained and (torch := torch_pass(*inputs)):
            found = [jnp.from_dlpack(x.contiguous()) for x in torch().tensors]
            wanted = (
                [expected[0], *(expected[1][0][x] for x in "xw")] if is_training else [expected]
            )
            checked_error(f"{name}, PyTorch", found, wanted)
            calls["PyTorch"] = torch
        del actual, expected
        yield _row(case, ours, calls, inputs)

    return measure()


def _row(case: Case, ours: Any, calls: dict[str, Callable], inputs: tuple) -> Row:
    arrays, is_training = inputs[0], len(inputs) == 2
    row: Row = {
        "case": case.name,
        "shape": case.shape,
        "pass": "both" if is_training else "forward",
    }
    row |= {"scratch": ours.memory_analysis().temp_size_in_bytes, "peak": bytes_on_a_device(ours)}
    if len(arrays["x"]) > _FEW_TOKENS:
        times = median_milliseconds(calls, calls_per_round=10 if len(arrays["x"]) < 10**5 else 1)
        return row | {"ms": times, "operations": _operations(case, arrays, is_training)}
    used = len(np.unique(arrays["expert_ids"]))
    floor = used * (arrays["gate_up"][0].nbytes + arrays["down"][0].nbytes)
    times = device_milliseconds({"ours": ours}, inputs, rounds=5)
    return row | {"ms": times, "floor_ms": floor / copy_bytes_per_microsecond() / 1e3}


def cells(row: Row) -> list[Any]:
    ours, others = row["ms"]["ours"], [x for x in row["ms"].items() if x[0] != "ours"]
    if "floor_ms" in row:
        rate = f"{row['floor_ms'] / ours:.0%} of a copy"
    else:
        rate = f"{row['operations'] / ours / 1e9:.0f} TFLOP/s"
    memory = (round(row[name] / 2**20) for name in ("scratch", "peak"))
    beside = ", ".join(f"{name} {ms:.3f}" for name, ms in others)
    return [row["case"], row["shape"], row["pass"], f"{ours:.3f}", rate, *memory, beside]


def _jobs(small: bool) -> dict[str, tuple[Case, bool]]:
    sizes, rows, tokens = (Sizes(4, 16, 8, 2), 64, 32) if small else (Sizes(), 65536, 16384)
    cases = [
        grouped_case(sizes, rows),
        grouped_case(sizes, rows, is_even=True),
        grouped_case(sizes, rows, rank=16),
        layer_case(sizes, tokens),
        layer_case(sizes, tokens, rank=16),
        layer_case(sizes, 10 * tokens),
    ]
    jobs = [(case, x) for case in cases for x in (False, True)]
    jobs.append((layer_case(sizes, _FEW_TOKENS), False))
    return {f"{c.name}, {c.shape}, {'both' if x else 'forward'}": (c, x) for c, x in jobs}


SUITE = Suite("experts", _jobs, compiled_first(_prepare), table(HEADER, cells))
