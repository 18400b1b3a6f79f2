"""Reads what a cubin or hsaco says about itself, apart from Triton's metadata and from our plan."""

import dataclasses
import re
import shutil
import struct
import subprocess
import tempfile

import msgpack

from jax_fused._runtime.releases import triton_folder

# EF_AMDGPU_MACH, from LLVM's guide to its AMDGPU backend.
_AMD_CHIPS = {0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950", 0x41: "gfx1100", 0x4E: "gfx1201"}
_FEATURE_ON_OR_OFF = 0xA00  # Set for xnack and sramecc unless the binary runs either way.


@dataclasses.dataclass(frozen=True)
class Parameter:
    offset: int
    size: int
    is_pointer: bool


@dataclasses.dataclass(frozen=True)
class Facts:
    kernel_name: str
    architecture: str
    toolchain: tuple
    warp_size: int
    threads: int
    static_shared_bytes: int
    parameters: tuple


def facts_of(image):
    machine, flags = struct.unpack_from("<H", image, 18)[0], struct.unpack_from("<I", image, 48)[0]
    return {190: _cubin_facts, 224: _hsaco_facts}[machine](image, flags)


def _hsaco_facts(image, flags):
    note = re.search(rb"\x07\0\0\0(....)\x20\0\0\0AMDGPU\0\0", image, re.DOTALL)
    metadata = image[note.end() :][: int.from_bytes(note[1], "little")]
    (kernel,) = msgpack.unpackb(metadata)["amdhsa.kernels"]
    assert not flags & _FEATURE_ON_OR_OFF
    parameters = tuple(
        Parameter(x[".offset"], x[".size"], x[".value_kind"] == "global_buffer")
        for x in kernel[".args"]
        if not x[".value_kind"].startswith("hidden_")  # The runtime fills those in.
    )
    return Facts(
        kernel[".name"],
        _AMD_CHIPS[flags & 0xFF],
        ({2: 4, 3: 5, 4: 6}[image[8]], 0),
        kernel[".wavefront_size"],
        kernel[".max_flat_workgroup_size"],
        kernel[".group_segment_fixed_size"],
        parameters,
    )


def _cubin_facts(image, flags):
    text = cuobjdump(image, "-elf", "-res-usage")
    pattern = r"Ordinal : (\w+)\s+Offset +: (\w+)\s+Size +: (\w+)\s+Pointee.*?Space : (\w+)"
    found = sorted([int(x, 16) for x in fields] for fields in re.findall(pattern, text))
    toolkit = re.search(r"toolkit=(\d\d)\.?(\d+)", text)
    return Facts(
        re.search(r"Function (\w+):", text)[1],
        f"sm_{flags & 0xFF if image[8] == 7 else flags >> 8 & 0xFF}",
        (int(toolkit[1]), int(toolkit[2])),
        32,
        int(re.search(r"EIATTR_REQNTID.*?Value:\s+(\w+)", text, re.DOTALL)[1], 16),
        # From sm_90 on, this counts the KiB that the driver reserves outside a program's limit.
        max(int(re.search(r"SHARED:(\d+)", text)[1]) - 1024, 0),
        tuple(Parameter(offset, size, space != 0) for _, offset, size, space in found),
    )


def cuobjdump(image, *options):
    tool = shutil.which("cuobjdump", path=triton_folder() / "backends/nvidia/bin") or "cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        return subprocess.check_output([tool, *options, file.name], text=True)
