"""Draws each case's speed-up over its best peer, won or lost."""

import itertools
import pathlib
from collections.abc import Mapping

import matplotlib
from matplotlib.figure import Figure

from harness.suite import Row


def _of_ops(rows: list[Row]) -> dict[str, float]:
    return {
        f"{x['case']}, {x['pass']} ({x['peer']['name']})": x["peer"]["ms"] / x["ours"]["ms"]
        for x in rows
    }


def _of_serving(rows: list[Row]) -> dict[str, float]:
    return {f"{x['case']} ({x['best']})": x["us"][x["best"]] / x["us"]["ours"] for x in rows}


def best_peers(rows: list[Row]) -> list[Row]:
    """Of each model, in order."""
    by_model = itertools.groupby((x for x in rows if x["way"] != "ours"), lambda x: x["case"])
    return [min(peers, key=lambda x: x["ms"]) for _, peers in by_model]


def _of_models(rows: list[Row]) -> dict[str, float]:
    return {f"{x['case']}, step ({x['way']})": x["speed_up"] for x in best_peers(rows)}


SUITES = {"peers": _of_ops, "serving": _of_serving, "models": _of_models}


def draw(runs: Mapping[str, tuple[str, list[Row]]], path: pathlib.Path) -> None:
    """`runs` has the environment and the rows of each of `SUITES`."""
    title = runs["peers"][0]
    ratios = {case: x for name, read in SUITES.items() for case, x in read(runs[name][1]).items()}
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
