"""Draws every speed-up of one run, won or lost, from the JSON that the benchmarks wrote."""

import argparse
import json
import pathlib
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from tables import Row


def _of_ops(rows: list[Row]) -> dict[str, float]:
    return {
        f"{x['case']}, {x['pass']} ({x['peer']['name']})": x["peer"]["ms"] / x["ours"]["ms"]
        for x in rows
    }


def _of_serving(rows: list[Row]) -> dict[str, float]:
    return {f"{x['case']} ({x['best']})": x["us"][x["best"]] / x["us"]["ours"] for x in rows}


def _of_models(rows: list[Row]) -> dict[str, float]:
    peers = sorted((x for x in rows if x["way"] != "ours"), key=lambda x: -x["ms"])
    best = {x["case"]: x for x in peers}
    return {f"{name}, step ({x['way']})": x["speed_up"] for name, x in best.items()}


_READERS = {"results": _of_ops, "serving": _of_serving, "models": _of_models}


def speed_ups(folder: pathlib.Path) -> tuple[dict[str, str], dict[str, float]]:
    """The run's environment, and each case's speed-up over its best peer."""
    runs = {name: json.loads((folder / f"{name}.json").read_text("utf-8")) for name in _READERS}
    environment = runs["results"]["environment"]
    if strays := [name for name, run in runs.items() if run["environment"] != environment]:
        raise ValueError(f"{strays[0]}.json is from another device or release than results.json.")
    return environment, {
        k: x for n, run in runs.items() for k, x in _READERS[n](run["rows"]).items()
    }


def draw(title: str, ratios: dict[str, float], path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 1 + 0.22 * len(ratios)), layout="constrained")
    axes, values = figure.subplots(), list(ratios.values())
    colours = ["tab:blue" if x >= 1 else "tab:orange" for x in values]
    bars = axes.barh(list(ratios), [x - 1 for x in values], left=1, color=colours)
    axes.bar_label(bars, [f"{x:.2f}x" for x in values], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlim=(min(1, *values) / 1.5, max(1, *values) * 1.5), ylim=(len(values), -1))
    axes.set_xlabel("Speed-up over the peer in brackets")
    axes.tick_params(labelsize=8)
    figure.suptitle(title, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jax_fused"}):
        figure.savefig(path, metadata={"Date": None})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=pathlib.Path, default="build/benchmarks", help="a folder")
    folder = parser.parse_args(argv).output
    try:
        environment, ratios = speed_ups(folder)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    draw(", ".join(map(" ".join, environment.items())), ratios, folder / "chart.svg")


if __name__ == "__main__":
    main()
