"""Writes the function that is compiled and launched: it takes bare pointers, and calls the kernel.

Every launcher can pass those, and tracing goes round the call, so that no kernel knows of either.
"""

import dataclasses
import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon

from jax_fused._device.view import View
from jax_fused._kernel import compat
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.signature import signature_of


@dataclasses.dataclass(frozen=True)
class Entry:
    function: Any
    buffers: tuple[Buffer, ...]  # Its first parameters: operands, and then results.
    constants: dict[str, Any]  # The rest.


@triton.jit
def _record(timeline: tl.tensor, start: tl.tensor, end: tl.tensor, unit: tl.tensor) -> None:
    """Writes this program's `tracing.ROW`."""
    row = timeline.to(tl.pointer_type(tl.int64)) + tl.program_id(0).to(tl.int64) * 4
    tl.store(row, start)
    tl.store(row + 1, end)
    tl.store(row + 2, unit)
    tl.store(row + 3, tl.num_programs(0))


@functools.lru_cache(maxsize=1024)
def entry_for(call: KernelCall, platform: str) -> Entry:
    _, order, bundles = signature_of(call)
    constants = {f"{name}_": value for name, value in call.other_arguments().items()}
    arguments = {name: f"{name}_" for name in call.other_arguments()}
    arguments |= dict.fromkeys(order, "None")
    buffers: list[Buffer] = []
    for side in (call.inputs, call.outputs):
        for buffer in sorted(side, key=lambda buffer: order.index(buffer.name)):
            buffers.append(buffer)
            constants[f"{buffer.name}_"] = buffer.layout
            arguments[buffer.name] = f"View({buffer.name}, {buffer.name}_)"
    for name, bundle in bundles.items():
        arguments[name] = f"{name}_type({', '.join(map(arguments.pop, bundle._fields))})"
    body = [f"kernel({', '.join(map('='.join, arguments.items()))})"]
    if call.timeline:
        buffers.append(call.timeline)
        record = f"record({call.timeline.name}, started, clock(), unit())"
        body = ["started = clock()", *body, "tl.debug_barrier()", record]
    parameters = [buffer.name for buffer in buffers] + [f"{x}: tl.constexpr" for x in constants]
    source = "\n    ".join([f"def {call.name}({', '.join(parameters)}):", *body]) + "\n"
    constants = {name: compat.constant(value) for name, value in constants.items()}
    function = _define(source, call.kernel, platform, tuple(bundles.items()))
    return Entry(function, tuple(buffers), constants)


@functools.cache
def _define(source: str, kernel_name: str, platform: str, bundles: tuple) -> Any:
    kernel = compat.kernel_named(kernel_name)
    clock, unit = compat.CLOCK_AND_UNIT[platform]
    scope = {"tl": tl, "View": View, "kernel": kernel}
    scope |= {"clock": clock, "unit": unit, "record": _record}
    scope |= {f"{name}_type": bundle for name, bundle in bundles}
    return define(source, kernel_name.partition(":")[2], scope, kernel.is_gluon())


def define(source: str, name: str, scope: dict[str, Any], is_gluon: bool) -> Any:
    """The Triton function of that name in `source`, whose globals are `scope`."""
    # Triton reads a function's source through `inspect`.
    file = f"<entry {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), {"__name__": __name__, **scope}, defined)
    return (gluon.jit if is_gluon else triton.jit)(defined[name])
