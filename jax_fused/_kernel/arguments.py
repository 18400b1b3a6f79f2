"""What a kernel receives: one call, with its arrays, its grid and its constants."""

import dataclasses
import json
import math
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._device.view import Grid, Layout
from jax_fused._kernel.layouts import Layouts
from jax_fused._runtime.tracing import ROW

TIMELINE = "timeline"
TRITON_TYPES = {
    "bool": "u1",
    **{f"{name}{n}": f"{name[0]}{n}" for name in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"fp{n}" for n in (16, 32, 64)},
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e4m3fnuz": "fp8e4b8",
    "float8_e5m2": "fp8e5",
    "float8_e5m2fnuz": "fp8e5b16",
}


def cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


def next_power_of_2(size: int, at_least: int = 1) -> int:
    """The smallest legal tile that covers `size`."""
    return max(1 << (size - 1).bit_length(), at_least)


@dataclasses.dataclass(frozen=True)
class DeviceFunction:
    """A Triton function as a field of a kernel's constant, such as a GEMM's epilogue."""

    device_function: str  # "module:function", or "module:def ..." for new source in its scope.


@dataclasses.dataclass(frozen=True)
class Box:
    """Passes an array as a TMA descriptor, for tiles over `row_axis` and the last axis.

    A `windowed` one sees that axis as every window of `rows` rows, and the rows within it. A load
    can then end at any row, since TMA fills in zeros past the window's end.
    """

    rows: int
    columns: int
    row_axis: int = -2
    windowed: bool = False


@dataclasses.dataclass(frozen=True)
class Buffer:
    name: str
    dtype: Any
    layout: Layout
    box: Box | None
    is_zeroed: bool = False  # An output that the kernel adds to.
    overwrites: str | None = None  # The input whose memory this output may take.
    is_update: bool = False  # It must start as that input, since the kernel writes only a part.
    own_shape: tuple[int, ...] | None = None  # XLA's, where the layout has another.

    @property
    def element_type(self) -> str:
        """fp8 is bytes to a kernel, since some targets lack the type."""
        is_bytes = self.dtype.name in ("bool", "float8_e4m3fn")
        return TRITON_TYPES["uint8" if is_bytes else self.dtype.name]

    @property
    def block(self) -> tuple[int, ...]:
        """The tile of its TMA descriptor, whose first axis is the vmap element."""
        assert self.box is not None
        leading = len(self.layout.shape) - 1 + self.box.windowed
        return (1,) * leading + (self.box.rows, self.box.columns)

    @property
    def copies(self) -> int:
        return math.prod(vmap.elements.size for vmap in self.layout.vmaps)

    @property
    def nbytes(self) -> int:
        return self.copies * self.layout.size * self.dtype.itemsize

    @property
    def array_type(self) -> jax.ShapeDtypeStruct:
        mapped = tuple(vmap.elements.size for vmap in self.layout.vmaps)
        shape = (*mapped, *(self.own_shape or self.layout.shape))
        return jax.ShapeDtypeStruct(tuple(map(int, shape)), self.dtype)

    def first_value(self, poisons: bool) -> float | None:
        """What an output holds before the launch, if that matters."""
        if self.nbytes == 0:
            return None
        is_poisoned = poisons and not self.overwrites and jnp.issubdtype(self.dtype, jnp.floating)
        return 0 if self.is_zeroed else math.nan if is_poisoned else None


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """One launch with nothing left open. The interpreter runs it, and `specialize` splits it."""

    kernel: str  # "module:function". Only compiling or interpreting it imports Triton.
    grid: Grid
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    config: Any  # A `Config`.
    constants: tuple[tuple[str, Any], ...]
    persistent: bool
    traced: bool
    zeroed_after: str | None = None  # An input. See `barriers.first_contents`.

    @property
    def name(self) -> str:
        return self.kernel.partition(":")[2]

    @property
    def timeline(self) -> Buffer | None:
        """A row for each program of a traced call. Its words are 32-bit, as JAX's are."""
        if not self.traced:
            return None
        layout = Layouts().of(TIMELINE, (self.grid.total, ROW.itemsize // 4), "*")
        return Buffer(TIMELINE, np.dtype(np.int32), layout, None)

    @property
    def results(self) -> tuple[Buffer, ...]:
        return (*self.outputs, self.timeline) if self.timeline else self.outputs

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.inputs + self.results

    @property
    def aliases(self) -> dict[int, int]:
        """The position of each input that is overwritten, and of the output that takes it."""
        names = [buffer.name for buffer in self.inputs]
        return {names.index(x.overwrites): i for i, x in enumerate(self.outputs) if x.overwrites}

    @property
    def device_functions(self) -> tuple[str, ...]:
        """The sources of those that the constants supply."""
        fields = (x for _, value in self.constants for x in getattr(value, "__dict__", {}).values())
        return tuple(x.device_function for x in fields if hasattr(x, "device_function"))

    def other_arguments(self) -> dict[str, Any]:
        """The kernel's arguments that are not arrays."""
        return {"grid": self.grid, "config": self.config, **dict(self.constants)}

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str | bytes) -> "KernelCall":
        """For the interpreter, which reads only the fields of dataclasses."""
        call = json.loads(text, object_hook=lambda fields: types.SimpleNamespace(**fields))
        for buffer in call.inputs + call.outputs:
            buffer.dtype, buffer.layout = np.dtype(buffer.dtype), Layout(**vars(buffer.layout))
        call.inputs, call.outputs = (
            tuple(Buffer(**vars(x)) for x in side) for side in (call.inputs, call.outputs)
        )
        return cls(**vars(call))
