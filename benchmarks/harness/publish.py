"""Writes the docs' tables, the chart and the README's figures from the results file."""

import pathlib
import re
from collections.abc import Iterable

from harness import chart, headlines
from harness.results import Results
from harness.suite import Row, Suite


def complete_runs(results: Results, suites: Iterable[Suite]) -> dict[Suite, tuple[str, list[Row]]]:
    """The environment and the rows of each suite that has all its jobs. GPU suites share one."""
    runs, environments = {}, {}
    for suite in suites:
        stored, jobs = results.get(suite.name, {}), list(suite.jobs(False))
        if stored.keys() >= set(jobs):
            for job in jobs:
                found = stored[job]["environment"]
                first = environments.setdefault(suite.needs_gpu or suite.name, found)
                if found != first:
                    raise ValueError(f"{suite.name}/{job} ran on {found}, and others on {first}.")
            runs[suite] = first, [row for job in jobs for row in stored[job]["rows"]]
    return runs


def _filled(page: str, marker: str, texts: list[str]) -> str:
    """Replaces what lies between each `<!-- marker -->` and its `<!-- end -->`."""
    before, *pieces = re.split(rf"(?s)<!-- {marker} -->.*?<!-- end -->", page)
    blocks = (f"<!-- {marker} -->\n\n{text}\n\n<!-- end -->" for text in texts)
    return before + "".join(map("".join, zip(blocks, pieces, strict=True)))


def with_tables(page: str, runs: dict[Suite, tuple[str, list[Row]]]) -> str:
    for suite, (environment, rows) in runs.items():
        first, *others = (table(rows) for table in suite.summaries or [suite.table])
        page = _filled(page, suite.name, [f"On {environment}.\n\n{first}", *others])
    return page


def publish(results: Results, suites: Iterable[Suite], root: pathlib.Path) -> None:
    runs, page = complete_runs(results, suites), root / "docs/benchmarks.md"
    page.write_text(with_tables(page.read_text("utf-8"), runs), "utf-8")
    by_name = {suite.name: run for suite, run in runs.items()}
    if by_name.keys() >= chart.SUITES.keys():
        chart.draw(by_name, root / "docs/chart.svg")
    if by_name.keys() >= headlines.SUITES:
        text = headlines.text({name: rows for name, (_, rows) in by_name.items()})
        readme = root / "README.md"
        readme.write_text(_filled(readme.read_text("utf-8"), "headlines", [text]), "utf-8")
