"""Splits a call into what its binary is compiled for, and the numbers that its launch passes."""

import dataclasses
from typing import Any

from jax_fused._device.scalars import Fields, Symbol, symbol_of
from jax_fused._kernel.arguments import Buffer, DeviceFunction, KernelCall


@dataclasses.dataclass(frozen=True)
class Array:
    name: str
    element_type: str
    block: tuple[int, ...] | None  # The tile, if it is passed as a TMA descriptor.


@dataclasses.dataclass(frozen=True)
class Specialization:
    """Calls for which this is equal run one binary. Its `repr` is part of the cache's key."""

    kernel: str
    device_functions: tuple[str, ...]
    arrays: tuple[Array, ...]  # The first parameters. The arguments' symbols follow.
    arguments: Fields  # The layout of each array, and all else that the kernel takes.
    options: tuple[int, int, int | None, int]  # The fields of `Config`.
    checks_bounds: bool
    traced: bool

    @property
    def name(self) -> str:
        return self.kernel.partition(":")[2]


def in_entry_order(call: KernelCall, for_jax_triton: bool = False) -> list[Buffer]:
    """jax-triton needs operands before results. Our own binaries take an array as either."""
    return sorted(call.buffers, key=lambda x: (for_jax_triton and x in call.results, x.name))


def specialize(
    call: KernelCall, for_jax_triton: bool = False
) -> tuple[Specialization, list[float]]:
    """Also returns the value of each symbol. For jax-triton there are none."""
    values: dict[Symbol, float] = {}

    def abstracted(value: Any, path: str) -> Any:
        if symbol := symbol_of(value):
            if for_jax_triton:
                return value + 0
            symbol = dataclasses.replace(symbol, name=symbol.name or path)
            if values.setdefault(symbol, value) != value:
                raise ValueError(f"{call.name} has {symbol.name} = {values[symbol]} and {value}.")
            return symbol
        if isinstance(value, tuple):
            return tuple(abstracted(x, f"{path}{i}") for i, x in enumerate(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, DeviceFunction):
            return Fields(tuple((k, abstracted(x, f"{path}_{k}")) for k, x in vars(value).items()))
        return value

    buffers, config = in_entry_order(call, for_jax_triton), call.config
    named = call.other_arguments() | {buffer.name: buffer.layout for buffer in buffers}
    arguments = Fields(tuple((name, abstracted(x, name)) for name, x in named.items()))
    specialization = Specialization(
        call.kernel,
        call.device_functions,
        tuple(Array(x.name, x.element_type, x.block if x.box else None) for x in buffers),
        arguments,
        (config.num_warps, config.num_stages, config.maxnreg, config.own_shared_bytes),
        any(buffer.layout.checked_as for buffer in buffers),
        call.traced,
    )
    return specialization, [values[symbol] for symbol in arguments.symbols]
