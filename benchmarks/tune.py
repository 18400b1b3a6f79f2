"""Times each kernel's candidate configs on this GPU, fastest first. studies.py has the cases.

Candidates compile in parallel. One that does not fit the GPU is left out. "none" is the heuristic's
config, and the others must give its results.
"""

import argparse
import concurrent.futures
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

import jax_fused
from harness import workers
from harness.case import normal
from harness.measure import checked_error
from harness.passes import both, forward
from harness.suite import Row, markdown
from jax_fused._kernel.kernel import Overrides
from jax_fused._tune.timing import device_milliseconds
from studies import Study, all_studies

HEADER = "| Study | Changes | Time, ms |\n|---|---|--:|"


def _inputs(study: Study) -> tuple[Any, ...]:
    arrays = study.case.make_inputs()
    if not study.trained:
        return (arrays,)
    return arrays, normal(99, *jax.eval_shape(study.case.ours, **arrays).shape)


def exported(name: str, small: bool, target: str, changes: Overrides) -> bytearray | None:
    """It takes the study's name, since a case cannot be sent to another process."""
    study = all_studies(small)[name]
    run = functools.partial(both, study.trained) if study.trained else forward
    ours = functools.partial(study.case.ours, implementation="triton")
    with study.changed(changes):
        export = jax_fused.export(jax.jit(functools.partial(run, ours)), target=target)
        try:
            return export(*jax.eval_shape(functools.partial(_inputs, study))).serialize()
        except ValueError as error:
            if not re.search("memory|registers", str(error)):
                raise
            return None


def _ranked(study: Study, programs: dict[str, concurrent.futures.Future]) -> Iterator[Row]:
    inputs = _inputs(study)
    calls: dict[str, Callable] = {}
    for changes, future in programs.items():
        if program := future.result():
            call = calls[changes] = jax.jit(jax.export.deserialize(program).call)
            checked_error(f"{study.name}, {changes}", call(*inputs), calls["none"](*inputs))
    times = device_milliseconds(calls, inputs, rounds=3)
    for changes, ms in sorted(times.items(), key=lambda x: x[1]):
        yield {"study": study.name, "changes": changes, "ms": ms}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a part of the studies' names")
    parser.add_argument("--small", action="store_true", help="tiny shapes, and one candidate")
    args = parser.parse_args(argv)
    if not (target := workers.local_architecture()):
        parser.error("JAX found no GPU. Install a GPU extra.")
    studies = all_studies(args.small)
    fitting = (name for name in studies if target == "sm_90" or "sm90" not in name)
    if not (names := [name for name in fitting if args.filter.lower() in name.lower()]):
        parser.error(f"{args.filter!r} is in none of {list(studies)}.")
    jax_fused.register()
    with workers.processes() as pool:
        programs = {
            name: {
                ", ".join(f"{k} {v}" for k, v in x.items()) or "none": pool.submit(
                    exported, name, args.small, target, x
                )
                for x in [{}, *studies[name].kernel.candidates[: 1 if args.small else None]]
            }
            for name in names
        }
    for name in names:
        rows = _ranked(studies[name], programs[name])
        print(markdown(HEADER, ([name, x["changes"], f"{x['ms']:.4f}"] for x in rows)), flush=True)


if __name__ == "__main__":
    main()
