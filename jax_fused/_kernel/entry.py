"""Writes the function that is compiled and launched: it takes bare pointers and scalars.

It gathers them into views and records, and calls the kernel. Tracing goes round that call.
"""

import dataclasses
import functools
from typing import Any

import triton
import triton.language as tl

from jax_fused._device.compat import bind
from jax_fused._device.scalars import Fields
from jax_fused._device.view import View
from jax_fused._kernel import compat
from jax_fused._kernel.arguments import TIMELINE, DeviceFunction
from jax_fused._kernel.signature import bundled, signature_of
from jax_fused._kernel.specialization import Specialization


@dataclasses.dataclass(frozen=True)
class Entry:
    function: Any  # It takes the specialization's arrays, its symbols, and then the constants.
    constants: dict[str, Any]


@triton.jit
def _write_row(timeline: tl.tensor, start: tl.tensor, end: tl.tensor, unit: tl.tensor) -> None:
    """Writes this program's `tracing.ROW`."""
    row = timeline.to(tl.pointer_type(tl.int64)) + tl.program_id(0).to(tl.int64) * 4
    tl.store(row, start)
    tl.store(row + 1, end)
    tl.store(row + 2, unit)
    tl.store(row + 3, tl.num_programs(0))


@functools.lru_cache(maxsize=1024)
def entry_for(specialization: Specialization, platform: str) -> Entry:
    source, supplied = specialization.kernel, specialization.device_functions
    pointers = [array.name for array in specialization.arrays]
    arrays = [name for name in pointers if name != TIMELINE]
    _, taken, bundles = signature_of(source, supplied, arrays)
    others = [name for name, _ in specialization.arguments.items if name not in pointers]
    arguments = {name: f"record.{name}" for name in others} | dict.fromkeys(taken, "None")
    arguments |= {name: f"View({name}, record.{name})" for name in arrays}
    arguments = bundled(arguments, bundles, lambda name, x: f"{name}_type({', '.join(x)})")
    scalars = [f"{symbol.name}_" for symbol in specialization.arguments.symbols]
    body = [
        f"record = bind({', '.join(['fields', *scalars])})",
        f"kernel({', '.join(map('='.join, arguments.items()))})",
    ]
    if specialization.traced:
        write = f"write_row({TIMELINE}, started, clock(), unit())"
        body = ["started = clock()", *body, "tl.debug_barrier()", write]
    constants = {
        "fields": _resolved(specialization.arguments),
        # Triton's cache is keyed by a constant's `repr`, which for a function ignores its body.
        "bodies": " ".join(compat.kernel_named(name).cache_key for name in supplied),
    }
    parameters = [*pointers, *scalars, *(f"{name}: tl.constexpr" for name in constants)]
    text = "\n    ".join([f"def {specialization.name}({', '.join(parameters)}):", *body]) + "\n"
    return Entry(_define(text, source, platform, tuple(bundles.items())), constants)


def _resolved(value: Any) -> Any:
    """With each `DeviceFunction` among its fields replaced by the function itself."""
    if isinstance(value, Fields):
        return Fields(tuple((name, _resolved(x)) for name, x in value.items))
    if isinstance(value, DeviceFunction):
        return compat.kernel_named(value.device_function)
    return value


@functools.cache
def _define(source: str, kernel_name: str, platform: str, bundles: tuple) -> Any:
    kernel = compat.kernel_named(kernel_name)
    clock, unit = compat.CLOCK_AND_UNIT[platform]
    scope = {"tl": tl, "View": View, "bind": bind, "kernel": kernel}
    scope |= {"clock": clock, "unit": unit, "write_row": _write_row}
    scope |= {f"{name}_type": bundle for name, bundle in bundles}
    return compat.define(source, scope, kernel.is_gluon())
