"""What tune.py varies: for each kernel, a case and candidate changes to its tiles."""

import contextlib
import dataclasses
import itertools
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax

import scan_cases
import serving_cases
from adapter_cases import adapter_case
from attention_cases import attention_case
from case import Case
from jax_fused._runtime.settings import override_settings

# A name in capitals is a private constant beside the table. Any other is a field of its tiles.
Changes = dict[str, int]


@dataclasses.dataclass(frozen=True)
class Study:
    name: str
    case: Case
    trained: tuple[str, ...]  # The gradients that need the kernel. A time includes the forward.
    table: str  # The function that chooses tiles, as module:name within jax_fused.
    candidates: list[Changes]

    @contextlib.contextmanager
    def changed(self, changes: Changes) -> Iterator[None]:
        path, name = self.table.split(":")
        module = pkgutil.resolve_name(f"jax_fused.{path}")
        table = getattr(module, name)
        fields = {key: x for key, x in changes.items() if key.islower()}
        constants = {f"_{key}": x for key, x in changes.items() if key.isupper()}

        def changed_table(*arguments: Any) -> Any:
            return (tiles := table(*arguments)) and dataclasses.replace(tiles, **fields)

        jax.clear_caches()
        with (
            mock.patch.multiple(module, **constants, **{name: changed_table}),
            override_settings(portable_only="portable" in self.name),
        ):
            yield


def _each(**choices: Sequence[int]) -> list[Changes]:
    return [dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values())]


def _attention(head_size: int, length: int) -> Iterator[Study]:
    case = attention_case("", (2, length, length, 32, 8, head_size))
    groups = (2, 3) if head_size < 256 else (2,)  # Three would have too few registers.
    forward = _each(groups=groups, columns=(64, 128), stages=(2, 3))
    portable = _each(queries=(64,), keys=(32, 64), warps=(4,), stages=(2, 3))
    portable += _each(queries=(128,), keys=(64,), warps=(4,), stages=(2, 3))
    portable += _each(queries=(128,), keys=(32, 64, 128), warps=(8,), stages=(2, 3))
    mirrored = [x | {"queries": x["keys"], "keys": x["queries"]} for x in portable]
    for kernel, trained, table, candidates in [
        ("hopper forward", (), "hopper_tiles:forward_tiles", forward),
        ("hopper backward", case.trained, "hopper_tiles:backward_tiles", _each(stages=(2, 3))),
        ("portable forward", (), "launch_forward:portable_tiles", portable),
        ("portable dq", ("query",), "launch_backward:portable_tiles", portable),
        ("portable dk and dv", ("key", "value"), "launch_backward:portable_tiles", mirrored),
    ]:
        name = f"attention, {kernel}, head size {head_size}"
        yield Study(name, case, trained, f"_ops.attention.{table}", candidates)


def _selective_scan(case: Case) -> Iterator[Study]:
    tables = "_ops.scan.selective.tiles"
    splits = _each(FILLING_WARPS=(528, 2112, 4224))
    forward = _each(steps=(4, 8, 16), channels=(16, 32), stages=(2, 4))
    backward = _each(channels=(16,), state=(2,), stages=(3, 4))
    backward += _each(channels=(32,), state=(1,), stages=(2, 3, 5))
    backward += _each(channels=(64,), state=(1,), warps=(2,), stages=(2, 3))
    yield Study(f"{case.name}, forward", case, (), f"{tables}:forward_tiles", forward + splits)
    yield Study(
        f"{case.name}, backward", case, case.trained, f"{tables}:backward_tiles", backward + splits
    )


def _ssd_scan(case: Case) -> Iterator[Study]:
    tables = "_ops.scan.ssd.tiles"
    walks = _each(columns=(32, 64), warps=(4, 8), stages=(1, 2, 3))
    walks += _each(columns=(32,), warps=(2,))  # Too few for wgmma, so it also checks the others.
    walks += _each(FILLING_PROGRAMS=(1056, 2112))
    pairs = _each(columns=(32, 64), stages=(2, 3, 4))
    states = _each(columns=(32, 64), state=(32, 64), stages=(2, 3))
    yield Study(f"{case.name}, forward", case, (), f"{tables}:walk_tiles", walks)
    yield Study(f"{case.name}, both walks", case, case.trained, f"{tables}:walk_tiles", walks)
    yield Study(f"{case.name}, pairs", case, case.trained, f"{tables}:pair_tiles", pairs)
    yield Study(f"{case.name}, states", case, case.trained, f"{tables}:state_tiles", states)


def _convolution(case: Case) -> Iterator[Study]:
    table, forward = "_ops.scan.conv.launch:_tiles", _each(MAPPED_AT_ONCE=(2048, 8192), WARPS=(2, 4))
    backward = _each(SUMMED_AT_ONCE=(256, 512, 1024), SPAN=(64, 256))
    yield Study(f"{case.name}, forward", case, (), table, forward)
    yield Study(f"{case.name}, both", case, case.trained, table, backward)


def _step(case: Case) -> Study:
    """The state is not donated here, so each time includes one copy of it."""
    candidates = _each(STATE_PER_PROGRAM=(1024, 2048, 8192), STATE_PER_THREAD=(8, 16, 32))
    return Study(case.name, case, (), "_ops.scan.step.launch:_tiles", candidates)


def _adapters(small: bool, outputs: int, rank: int) -> Iterator[Study]:
    rows, inputs = (128, 256) if small else (8192, 4096)
    hopper = _each(band=(4, 16), projectors=(0, 4)) + _each(columns=(128,), output_parts=(1, 2))
    few_rows = _each(columns=(64, 128), span=(512, 1024, 2048), depth=(64, 128), warps=(2, 4))
    converting = _each(rows=(128, 256), columns=(64, 128), stages=(3, 4))
    dropped = _each(rows=(16, 32), depth=(64, 128), warps=(1, 2))
    norm = _each(columns=(64, 128), span=(1024, 4096), stages=(3, 5))
    for name, kind, tokens, trains, table, candidates in [
        ("hopper LoRA", "LoRA", rows, True, "hopper_tiles", hopper),
        ("int8, decoding", "LoRA on int8", 16, False, "span_tiles", few_rows),
        ("int8, training", "LoRA on int8", rows, True, "portable_tiles", converting),
        ("dropout", "LoRA with dropout", rows, True, "dropped_tiles", dropped),
        ("DoRA's norm", "DoRA", 16, False, "norm_tiles", norm),
    ]:
        case = adapter_case(kind, tokens, inputs, outputs, rank)
        name, trained = f"adapters, {name}, rank {rank}", case.trained if trains else ()
        yield Study(name, case, trained, f"_ops.lora.tiles:{table}", candidates)


def _serving(small: bool) -> Iterator[Study]:
    decode = _each(keys=(32, 64, 128), warps=(2, 4), stages=(3, 5))
    decode += _each(SEVERAL_WAVES=(1024, 2048), SHORTEST_SPAN=(256, 512))
    decode += _each(ONE_WAVE=(128, 512))
    for case in serving_cases.decoding(small):
        yield Study(f"serving, {case.name}", case, (), "_ops.attention.launch_decode:_tiles", decode)
    shrink = _each(span=(512, 1024, 4096), depth=(64, 128, 256), stages=(3, 5))
    gradient = _each(columns=(64, 128), depth=(32, 64), stages=(3, 5))
    few, *many = serving_cases.adapters(small)
    kernels = [(few, "token_sum", (), _each(columns=(64, 128, 256)))]
    for case in many:
        kernels += [
            (case, "shrink", (), shrink),
            (case, "expand", (), _each(columns=(64, 128, 256), warps=(2, 4, 8))),
            (case, "gradient", case.trained, gradient),
        ]
    for case, kernel, trained, candidates in kernels:
        name, table = f"serving, {case.name}, {kernel}", f"_ops.multi_lora.tiles:{kernel}_tiles"
        yield Study(name, case, trained, table, candidates)


def all_studies(small: bool) -> dict[str, Study]:
    studies = [x for size in (64, 128, 256) for x in _attention(size, 256 if small else 4096)]
    *selective, ssd = scan_cases.small_scans() if small else scan_cases.scans()
    studies += [x for case in selective for x in _selective_scan(case)]
    convolution = scan_cases.convolution_case(8, 32 if small else 2048, 4096)
    studies += [*_ssd_scan(ssd), *_convolution(convolution)]
    studies += [_step(case) for case in scan_cases.steps(small) if "conv" not in case.name]
    studies += [*_adapters(small, 4096, 16), *_adapters(small, 14336, 64), *_serving(small)]
    return {study.name: study for study in studies}
