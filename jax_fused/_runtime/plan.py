"""Writes the attributes of a custom call. ffi/plan.cc reads them.

Exported programs store this format, so a change needs a new VERSION and the handler keeps reading
the old ones. docs/architecture.md describes it.
"""

import dataclasses
import hashlib
import struct
import zlib

CALL_TARGET = "jax_fused_launch"
VERSION = 2
_MAGIC = b"jaxfused"


@dataclasses.dataclass(frozen=True)
class Stamp:
    """What the binary needs. The handler checks it against the device before loading."""

    platform: str
    architecture: str
    toolchain: tuple[int, int]  # CUDA: the assembler's release. ROCm: the code object version.
    warp_size: int
    shared_bytes: int


@dataclasses.dataclass(frozen=True)
class Pointer:
    buffer: int


@dataclasses.dataclass(frozen=True)
class Scalar:
    bits: int


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Dimensions run from the innermost outwards."""

    buffer: int
    element_type: int  # CUtensorMapDataType
    swizzle: int  # CUtensorMapSwizzle
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]


Parameter = Pointer | Scalar | TensorMap


@dataclasses.dataclass(frozen=True)
class Plan:
    stamp: Stamp
    kernel_name: str
    image: bytes = dataclasses.field(repr=False)
    programs: int  # Along x.
    programs_per_sm: int  # If not 0, the handler caps the grid and the kernel loops.
    threads: int
    buffer_bytes: tuple[int, ...]  # Operands, then results.
    parameters: tuple[Parameter, ...]
    programs_yz: tuple[int, int] = (1, 1)
    # CUDA only.
    cluster: int = 1  # CTAs in each program.
    is_cooperative: bool = False
    uses_pdl: bool = False  # Programmatic dependent launch.


def call_attributes(plan: Plan) -> dict[str, bytes]:
    stamp = plan.stamp
    body = b"".join(
        [
            _pack(stamp.platform.encode(), stamp.architecture.encode(), *stamp.toolchain),
            _pack(stamp.warp_size, stamp.shared_bytes, plan.kernel_name.encode()),
            _pack(hashlib.sha256(plan.image).digest(), len(plan.image), zlib.crc32(plan.image)),
            _pack(plan.programs, plan.programs_per_sm, plan.threads),
            _pack(*plan.programs_yz, plan.cluster, plan.is_cooperative, plan.uses_pdl),
            _pack(len(plan.buffer_bytes), *plan.buffer_bytes, len(plan.parameters)),
            *map(_pack_parameter, plan.parameters),
        ]
    )
    return {"plan": _MAGIC + _pack(VERSION, zlib.crc32(body)) + body, "image": plan.image}


def _pack(*fields: int | bytes) -> bytes:
    return b"".join(
        _pack(len(field)) + field if isinstance(field, bytes) else struct.pack("<Q", field)
        for field in fields
    )


def _pack_parameter(parameter: Parameter) -> bytes:
    match parameter:
        case Pointer(buffer):
            return _pack(0, buffer)
        case Scalar(bits):
            return _pack(1, bits)
        case TensorMap(buffer, element_type, swizzle, sizes, byte_strides, box):
            dimensions = map(_pack, sizes, byte_strides, box)
            return _pack(2, buffer, element_type, swizzle, len(sizes)) + b"".join(dimensions)
