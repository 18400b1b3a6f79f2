"""Times candidate tiles for each attention kernel on this GPU, fastest first.

Candidates compile in parallel. One that does not fit the GPU is left out. The first of each study
is what the tables in jax_fused/_attention choose, and the others must give its results.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax

import jax_fused
from jax_fused._abi.settings import override_settings
from jax_fused._abi.targets import PLATFORMS, local_gpus, local_target
from jax_fused._attention import hopper_tiles, launch_backward, launch_forward
from measure import checked_error, median_milliseconds
from run import both
from tables import Row, argument_parser, chosen_names, write_table

HEADER = "| Study | Changes | Time, ms |\n|---|---|--:|"


def _each(**choices: Sequence[int]) -> list[dict[str, int]]:
    return [dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values())]


_PORTABLE = [
    {"queries": queries, "keys": keys, "warps": warps, "stages": stages}
    for queries, keys, warps in [
        (64, 32, 4),
        (64, 64, 4),
        (128, 32, 8),
        (128, 64, 4),
        (128, 64, 8),
        (128, 128, 8),
    ]
    for stages in (2, 3)
]
_MIRRORED = [x | {"queries": x["keys"], "keys": x["queries"]} for x in _PORTABLE]
# The kernel, the gradients that need it, and changes to its tiles. A time includes the forward.
_KERNELS = {
    "hopper forward": ((), _each(groups=(2, 3), columns=(64, 128), stages=(2, 3))),
    "hopper backward": (("query", "key", "value"), _each(stages=(2, 3))),
    "portable forward": ((), _PORTABLE),
    "portable backward_query": (("query",), _PORTABLE),
    "portable backward_key_value": (("key", "value"), _MIRRORED),
}


@dataclasses.dataclass(frozen=True)
class Study:
    kernel: str
    head_size: int
    length: int

    @property
    def name(self) -> str:
        return f"{self.kernel}, head size {self.head_size}"

    @property
    def candidates(self) -> list[dict[str, int]]:
        """Three warp groups have too few registers at head size 256."""
        return [x for x in _KERNELS[self.kernel][1] if x.get("groups") != 3 or self.head_size < 256]

    def inputs(self) -> tuple[dict[str, jax.Array], jax.Array]:
        shapes = [(2, self.length, heads, self.head_size) for heads in (32, 8, 8, 32)]
        *arrays, d_out = (
            jax.random.normal(jax.random.key(i), x, "bfloat16") for i, x in enumerate(shapes)
        )
        return dict(zip(("query", "key", "value"), arrays, strict=True)), d_out


@contextlib.contextmanager
def _changed_tiles(kernel: str, changes: dict[str, int]) -> Iterator[None]:
    family, which = kernel.split()
    if family == "hopper":
        module, name = hopper_tiles, f"{which}_tiles"
    else:
        module, name = launch_forward if which == "forward" else launch_backward, "portable_tiles"
    table = getattr(module, name)

    def changed(*arguments: Any) -> Any:
        return (tiles := table(*arguments)) and dataclasses.replace(tiles, **changes)

    jax.clear_caches()
    with (
        mock.patch.object(module, name, changed),
        override_settings(portable_only=family == "portable"),
    ):
        yield


def _export(study: Study, target: str, changes: dict[str, int]) -> bytearray | None:
    attend = functools.partial(jax_fused.dot_product_attention, is_causal=True)
    trained = _KERNELS[study.kernel][0]
    with _changed_tiles(study.kernel, changes):
        export = jax_fused.export(jax.jit(functools.partial(both, trained, attend)), target=target)
        try:
            return export(*jax.eval_shape(study.inputs)).serialize()
        except ValueError as error:
            if "memory" not in str(error):
                raise
            return None


def _ranked(study: Study, programs: dict[str, concurrent.futures.Future]) -> Iterator[Row]:
    inputs = study.inputs()
    calls: dict[str, Callable] = {}
    for changes, future in programs.items():
        if program := future.result():
            calls[changes] = functools.partial(
                jax.jit(jax.export.deserialize(program).call), *inputs
            )
            checked_error(f"{study.name}, {changes}", calls[changes](), calls["none"]())
    for changes, ms in sorted(median_milliseconds(calls, rounds=3).items(), key=lambda x: x[1]):
        yield {"study": study.name, "changes": changes, "ms": ms}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    args = parser.parse_args(argv)
    if not (platform := next(filter(local_gpus, PLATFORMS), None)):
        parser.error("JAX found no GPU. Install a GPU extra.")
    target = local_target(platform).architecture
    kernels = [kernel for kernel in _KERNELS if target == "sm_90" or "portable" in kernel]
    studies = [
        Study(x, size, 256 if args.small else 4096) for x in kernels for size in (64, 128, 256)
    ]
    names = chosen_names(parser, args.only, (study.name for study in studies))
    jax_fused.register()
    with (
        mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"),  # For the processes that compile.
        concurrent.futures.ProcessPoolExecutor(
            mp_context=multiprocessing.get_context("spawn")
        ) as pool,
    ):
        programs = {
            study: {
                ", ".join(f"{k} {v}" for k, v in x.items()) or "none": pool.submit(
                    _export, study, target, x
                )
                for x in [{}, *study.candidates[: 1 if args.small else None]]
            }
            for study in studies
            if study.name in names
        }
    rows = (row for study, futures in programs.items() for row in _ranked(study, futures))
    write_table(
        args.output / "tuning", HEADER, rows, lambda x: [x["study"], x["changes"], f"{x['ms']:.3f}"]
    )


if __name__ == "__main__":
    main()
