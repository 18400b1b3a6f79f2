"""The command line that the benchmarks share, and their output as JSON and Markdown."""

import argparse
import importlib.metadata
import json
import pathlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

Row = dict[str, Any]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=pathlib.Path, default="build/benchmarks", help="a folder")
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try it quickly")
    return parser


def parsed_for_gpu(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Any:
    args = parser.parse_args(argv)
    if not args.small and jax.default_backend() != "gpu":
        parser.error("JAX found no GPU. Install a GPU extra, or pass --small.")
    return args


def chosen_names(parser: argparse.ArgumentParser, only: str, names: Iterable[str]) -> list[str]:
    known = list(names)
    if not (chosen := [name for name in known if only.lower() in name.lower()]):
        parser.error(f"--only {only!r} matches none of {known}.")
    return chosen


def write_table(
    path: pathlib.Path, header: str, rows: Iterable[Row], cells: Callable[[Row], list[Any]]
) -> None:
    """Prints each row as it is measured, and saves it, so that a later failure loses nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"environment": _environment(), "rows": []}
    lines = [", ".join(map(" ".join, results["environment"].items())), "", header]
    print(*lines, sep="\n", flush=True)
    for row in rows:
        results["rows"].append(row)
        lines.append(f"| {' | '.join(map(str, cells(row)))} |")
        print(lines[-1], flush=True)
        path.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n", "utf-8")
        path.with_suffix(".md").write_text("\n".join(lines) + "\n", "utf-8")


def _environment() -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():  # The first on the path is the one in use.
        if re.fullmatch(r"jax|jax.fused|(jax.)?triton|nvidia.cudnn.cu\d+", package.name):
            versions.setdefault(package.name, package.version)
    return {"device": jax.devices()[0].device_kind, **dict(sorted(versions.items()))}
