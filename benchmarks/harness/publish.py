"""Writes the tables of docs/benchmarks.md, and the chart, from the results file."""

import pathlib
import re
from collections.abc import Iterable

from harness import chart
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


def with_tables(page: str, runs: dict[Suite, tuple[str, list[Row]]]) -> str:
    """Replaces what lies between `<!-- suite -->` and `<!-- end -->`, table by table."""
    for suite, (environment, rows) in runs.items():
        tables = [table(rows) for table in suite.summaries or [suite.table]]
        tables[0] = f"On {environment}.\n\n{tables[0]}"
        between, *pieces = re.split(rf"(?s)<!-- {suite.name} -->.*?<!-- end -->", page)
        blocks = (f"<!-- {suite.name} -->\n\n{text}\n\n<!-- end -->" for text in tables)
        page = between + "".join(map("".join, zip(blocks, pieces, strict=True)))
    return page


def publish(results: Results, suites: Iterable[Suite], docs: pathlib.Path) -> None:
    runs, page = complete_runs(results, suites), docs / "benchmarks.md"
    page.write_text(with_tables(page.read_text("utf-8"), runs), "utf-8")
    by_name = {suite.name: run for suite, run in runs.items()}
    if by_name.keys() >= chart.SUITES.keys():
        chart.draw(by_name, docs / "chart.svg")
