"""A benchmark as the command sees it: named jobs that give rows, and tables of those rows."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from harness.workers import in_threads

Row = dict[str, Any]  # Plain JSON.
Table = Callable[[Sequence[Row]], str]  # To Markdown.


@dataclasses.dataclass(frozen=True, eq=False)
class Suite:
    name: str
    jobs: Callable[[bool], Mapping[str, Any]]  # From `small` to each job, by its name.
    # (jobs, small) to each job's rows, in order. It gets all at once, so it may compile ahead.
    measure: Callable[[Sequence[Any], bool], Iterable[list[Row]]]
    table: Table  # Of every row.
    summaries: Sequence[Table] = ()  # If there are any, the docs show these in its place.
    needs_gpu: bool = True


def each(measure: Callable[[Any], Iterable[Row]]) -> Callable:
    """For a suite whose jobs have nothing to share."""
    return lambda jobs, _: (list(measure(job)) for job in jobs)


def compiled_first(prepare: Callable[[Any], Iterator[Row]]) -> Callable:
    """`prepare` compiles a job's programs, and returns a generator that checks and times them.

    Jobs compile side by side, and all before any timing: XLA runs on the GPU to choose its kernels.
    """
    return lambda jobs, _: map(list, in_threads(prepare, jobs))


def markdown(header: str, lines: Iterable[Iterable[Any]]) -> str:
    return "\n".join([header, *(f"| {' | '.join(map(str, cells))} |" for cells in lines)])


def table(header: str, cells: Callable[[Row], list[Any]]) -> Table:
    return lambda rows: markdown(header, map(cells, rows))
