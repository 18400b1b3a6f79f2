"""Checks each op, times it beside its peer, and writes results.json and results.md."""

import argparse
import functools
import importlib.metadata
import json
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import cases
from measure import checked_error, median_milliseconds


def forward(function: Callable, arrays: cases.Arrays) -> jax.Array:
    return function(**arrays)


def both(trained: Sequence[str], function: Callable, arrays: cases.Arrays, d_out: jax.Array) -> Any:
    out, pull_back = jax.vjp(lambda x: function(**arrays | x), {n: arrays[n] for n in trained})
    return out, pull_back(d_out)


def measure_case(case: cases.Case) -> Iterator[dict[str, Any]]:
    arrays = case.make_inputs()
    yield measure_pass(case, "forward", forward, arrays)
    if case.trained:
        out = jax.eval_shape(case.ours, **arrays)
        d_out = jax.random.normal(jax.random.key(99), out.shape, out.dtype)
        yield measure_pass(case, "both", functools.partial(both, case.trained), arrays, d_out)


def measure_pass(case: cases.Case, name: str, run: Callable, *inputs: Any) -> dict[str, Any]:
    with jax.default_matmul_precision("highest"):
        wide = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
        reference = jax.jit(functools.partial(run, case.reference)).lower(*wide)
    expected = reference.compile({"xla_gpu_autotune_level": 0})(*wide)  # It is not timed.
    row: dict[str, Any] = {"case": case.name, "shape": case.shape, "pass": name}
    calls = {}
    for side, function in {"ours": case.ours, "peer": case.peer}.items():
        compiled = jax.jit(functools.partial(run, function)).lower(*inputs).compile()
        calls[side] = functools.partial(compiled, *inputs)
        row[side] = {
            "error": checked_error(f"{case.name}, {name}, {side}", calls[side](), expected),
            "scratch_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20,
            "ran_kernels": "jax_fused_launch" in compiled.as_text(),
        }
    for side, milliseconds in median_milliseconds(calls).items():
        row[side]["ms"] = milliseconds
    row["peer"]["name"] = case.peer_name
    return row


HEADER = """\
| Case | Shape | Pass | Ours, ms | Peer | Peer, ms | Speed-up | Scratch, MiB: ours / peer |
|---|---|---|--:|---|--:|--:|--:|"""


def table_row(row: dict[str, Any]) -> str:
    ours, peer = row["ours"], row["peer"]
    cells = [
        *(row[column] for column in ("case", "shape", "pass")),
        f"{ours['ms']:.3f}" + ("" if ours["ran_kernels"] else " (XLA path)"),
        peer["name"],
        f"{peer['ms']:.3f}",
        f"{peer['ms'] / ours['ms']:.2f}x",
        f"{ours['scratch_mib']:.0f} / {peer['scratch_mib']:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def environment() -> dict[str, str]:
    versions = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if re.fullmatch(r"jax|jax.fused|triton|nvidia.cudnn.cu\d+", package.name)
    }
    return {"device": jax.devices()[0].device_kind, **dict(sorted(versions.items()))}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=pathlib.Path, default="build/benchmarks", help="a folder")
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try it quickly")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    args = parser.parse_args(argv)
    if not args.small and jax.default_backend() != "gpu":
        parser.error("JAX found no GPU. Install a GPU extra, or pass --small.")
    known = list(cases.small() if args.small else cases.full_size())
    chosen = [case for case in known if args.only.lower() in case.name.lower()]
    if not chosen:
        parser.error(f"--only {args.only!r} matches none of {[case.name for case in known]}.")
    args.output.mkdir(parents=True, exist_ok=True)

    results: dict[str, Any] = {"environment": environment(), "rows": []}
    lines = [", ".join(map(" ".join, results["environment"].items())), "", HEADER]
    print(*lines, sep="\n", flush=True)
    for row in (row for case in chosen for row in measure_case(case)):
        results["rows"].append(row)
        lines.append(table_row(row))
        print(lines[-1], flush=True)
        (args.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        (args.output / "results.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
