"""The results file: for each suite and job, its rows and where they were measured."""

import functools
import importlib.metadata
import json
import os
import pathlib
import re
from typing import Any

import jax

from harness.suite import Row, Suite

Results = dict[str, dict[str, Any]]


def read(path: pathlib.Path) -> Results:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def update(path: pathlib.Path, suite: Suite, job: str, rows: list[Row]) -> None:
    """Replaces one job's rows, at once, so that a later failure loses nothing."""
    results = read(path)
    results.setdefault(suite.name, {})[job] = {"environment": _environment(suite), "rows": rows}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    draft.replace(path)


@functools.cache
def _environment(suite: Suite) -> str:
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():  # The first on the path is the one in use.
        if re.fullmatch(r"jax|triton|nvidia.cudnn.cu\d+", package.name):
            versions.setdefault(package.name, package.version)
    device = jax.devices()[0].device_kind if suite.needs_gpu else f"{os.cpu_count()} CPU cores"
    return ", ".join([device, *map(" ".join, sorted(versions.items()))])
