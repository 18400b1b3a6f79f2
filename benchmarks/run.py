"""Runs benchmarks, updates their rows in results.json, and rewrites the docs' tables and chart.

A job's name is "suite/case". It runs if it contains any of the filters, or if there are none.
"""

import argparse
import pathlib
from collections.abc import Sequence

import jax

from harness import publish, results
from models import elementwise, training
from ops import (
    adapters,
    attention_accuracy,
    attention_long_rows,
    attention_memory,
    attention_variants,
    batching,
    binaries,
    block_scaled,
    cross_entropy,
    experts,
    launch_cost,
    lowering,
    peers,
    scan_scaling,
    scan_steps,
    serving,
    sharded_time,
    tuning,
)

ROOT = pathlib.Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.json"
# NVIDIA's profiler stays attached once used, so the suites that the host's clock times come first.
SUITES = [scan_scaling.CHUNKED] + [
    module.SUITE
    for module in (
        *(peers, attention_variants, attention_accuracy, attention_long_rows, attention_memory),
        *(scan_scaling, scan_steps, launch_cost, training, experts),
        *(serving, batching, elementwise, adapters, block_scaled, cross_entropy),
        *(tuning, sharded_time, lowering, binaries),
    )
]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", metavar="filter", help='such as "peers/attention"')
    parser.add_argument("--list", action="store_true", help="print the jobs, and run none")
    parser.add_argument("--small", action="store_true", help="tiny shapes, which a CPU can run")
    parser.add_argument(
        "--output", type=pathlib.Path, help="another file. The docs stay as they are."
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)

    def is_chosen(name: str) -> bool:
        return any(x.lower() in name.lower() for x in args.filters or [""])

    chosen = {
        suite: jobs
        for suite in SUITES
        if (
            jobs := {
                k: x for k, x in suite.jobs(args.small).items() if is_chosen(f"{suite.name}/{k}")
            }
        )
    }
    if not chosen:
        parser.error(f"No job's name contains any of {args.filters}. --list prints the names.")
    if args.list:
        print(*(f"{suite.name}/{job}" for suite in chosen for job in chosen[suite]), sep="\n")
        return
    if any(x.needs_gpu for x in chosen) and not args.small and jax.default_backend() != "gpu":
        parser.error("JAX found no GPU. Install a GPU extra, or pass --small.")
    path = args.output or (ROOT / "build" / "small-results.json" if args.small else RESULTS)
    for suite, jobs in chosen.items():
        for job, rows in zip(jobs, suite.measure(list(jobs.values()), args.small), strict=True):
            results.update(path, suite, job, rows)
            print(f"{suite.name}/{job}\n{suite.table(rows)}\n", flush=True)
    if path == RESULTS and not args.small:
        try:
            publish.publish(results.read(path), SUITES, ROOT)
        except ValueError as error:
            parser.exit(1, f"The results are saved, but the docs would mix two runs: {error}\n")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", max(sharded_time.COUNTS))
    main()
