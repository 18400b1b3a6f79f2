"""The installed handler, called as XLA calls it, over CUDA and HIP libraries that record."""

import struct
from dataclasses import replace

import pytest

from jax_fused._runtime.plan import Plan, Pointer, Scalar, Stamp, TensorMap, call_attributes
from stand_ins import (
    CUDA,
    FAILED_PRECONDITION,
    FFI,
    INTERNAL,
    INVALID_ARGUMENT,
    NATIVE,
    ROCM,
    Call,
    Launch,
    compile_cxx,
)

STAMPS = {
    "cuda": Stamp("cuda", "sm_90", (12, 8), warp_size=32, shared_bytes=60000),
    "rocm": Stamp("rocm", "gfx942", (5, 0), warp_size=64, shared_bytes=60000),
}
IMAGE = b"\x7fELF\0\xff binary"
PARAMETERS = (Pointer(1), Scalar(2**32 - 2), Pointer(0), Scalar(2**40))
MAP = TensorMap(1, element_type=9, swizzle=3, sizes=(8, 4), byte_strides=(2, 16), box=(64, 32))
BUFFERS = (2**44, 32, 3200, 64)

on_each_host = pytest.mark.parametrize("host", [CUDA, ROCM], ids=["cuda", "rocm"])


def call_for(host, *, device=0, buffers=BUFFERS, stamp=None, **changes):
    stamp = replace(STAMPS[host.platform], **stamp or {})
    plan = replace(Plan(stamp, "kernel", IMAGE, 70000, 0, 128, (32, 64), PARAMETERS), **changes)
    return Call(**call_attributes(plan), buffers=buffers, device=device)


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_our_declarations_agree_with_the_vendors_header(vendor):
    done = compile_cxx("-fsyntax-only", f"-I{FFI}", NATIVE / f"{vendor}_signatures.cc")
    assert done.returncode == 0, done.stderr


def test_a_wrong_declaration_does_not_compile(tmp_path):
    header = (FFI / "hip_api.h").read_text()
    mistakes = {
        "hipSetDevice": ("hipSetDevice, int(int)", "hipSetDevice, int(long)"),
        "hipModuleLoadData": ("int(void**, const void*)", "int(void*, const void*)"),
        "hipGetErrorName": ("Name, const char*(int)", "Name, int(int, const char**)"),
        "hipGetDevicePropertiesR0600": ("after[56]", "after[48]"),
    }
    for old, new in mistakes.values():
        header = header.replace(old, new)
    (tmp_path / "hip_api.h").write_text(header)
    errors = compile_cxx("-fsyntax-only", f"-I{tmp_path}", NATIVE / "hip_signatures.cc").stderr
    failed = [line for line in errors.splitlines() if "error: static" in line]
    assert sorted(line.split()[-1].strip('"') for line in failed) == sorted(mistakes)


@on_each_host
def test_a_module_loads_while_initializing_and_the_arguments_arrive_whole(host):
    record = host.run(call_for(host, device=2), parameter_bytes=(8, 4, 8, 8))
    arguments = [struct.pack(*x) for x in [("Q", 3200), ("i", -2), ("Q", 2**44), ("Q", 2**40)]]
    assert record == [
        ("load", (2, IMAGE)),
        *[("allow_shared", (60000,))] * (host is CUDA),
        ("initialized", ()),
        ("launch", Launch(2, "kernel", [70000, 1, 1], [128, 1, 1], 60000, arguments)),
    ]


@pytest.mark.parametrize(
    ("version", "rows", "clears_bit"), [(13010, 4, True), (13020, 4, False), (13010, 8192, False)]
)
def test_a_tensor_map_is_encoded_and_passed_by_value(version, rows, clears_bit):
    parameters = (Scalar(1), replace(MAP, sizes=(8, rows)))
    sizes = {"buffer_bytes": (32, 16 * rows), "buffers": (16, 32, 3200, 16 * rows)}
    call = call_for(CUDA, parameters=parameters, **sizes)
    record = replace(CUDA, version=version).run(call, parameter_bytes=(4, 128))
    assert record.of("tensor_map") == [(9, 3, [8, rows], [16], [64, 32], [1, 1])]
    words = struct.unpack("16q", record.of("launch")[0].bytes[1])
    assert words == (3200, ~(clears_bit << 21), *[-1] * 14)


@on_each_host
def test_a_persistent_grid_is_capped_by_each_devices_sms(host):
    calls = [
        call_for(host, device=device, programs=programs, programs_per_sm=2)
        for device, programs in [(0, 70000), (2, 70000), (1, 7)]
    ]
    assert [launch.grid[0] for launch in host.run(*calls).of("launch")] == [20, 24, 7]


@on_each_host
def test_a_grid_has_three_axes(host):
    (launch,) = host.run(call_for(host, programs=3, programs_yz=(5, 65535))).of("launch")
    assert launch.grid == [3, 5, 65535]


@pytest.mark.parametrize(
    ("changes", "width", "attributes"),
    [
        ({"cluster": 4}, 28, [(4, 4, 1, 1), (5, 1, 0, 0)]),
        ({"cluster": 4, "programs_per_sm": 1}, 8, [(4, 4, 1, 1), (5, 1, 0, 0)]),
        ({"is_cooperative": True}, 7, [(2, 1, 0, 0)]),
        ({"uses_pdl": True}, 7, [(6, 1, 0, 0)]),
    ],
)
def test_launch_attributes_reach_cuda_and_are_refused_for_hip(changes, width, attributes):
    changes = changes | {"programs": 7, "programs_yz": (2, 3)}
    record = CUDA.run(call_for(CUDA, **changes), parameter_bytes=[8])
    assert record.of("attribute") == attributes
    first = [struct.pack("Q", 3200)]
    assert record.of("launch") == [Launch(0, "kernel", [width, 2, 3], [128, 1, 1], 60000, first)]
    (error,) = ROCM.run(call_for(ROCM, **changes)).of("error")
    assert "launch attributes that only CUDA has" in error.message


@on_each_host
def test_concurrent_first_calls_load_once_on_each_device(host):
    calls = [call_for(host, device=i % 3, programs=1 + i % 5) for i in range(300)]
    record = host.run(*calls, threads=16)
    assert sorted(record.of("load")) == [(device, IMAGE) for device in range(3)]
    launched = sorted((launch.device, launch.grid[0]) for launch in record.of("launch"))
    assert launched == sorted((i % 3, 1 + i % 5) for i in range(300))


@on_each_host
def test_a_damaged_plan_is_not_taken_for_the_good_one_before_it(host):
    good = call_for(host)
    record = host.run(good, good._replace(plan=good.plan[:-1] + b"!"))
    assert [x for x in record.kinds if x in ("launch", "error")] == ["launch", "error"]


@pytest.mark.parametrize(
    ("host", "function", "unloads"),
    [
        *[(CUDA, x, False) for x in ("cuDriverGetVersion", "cuCtxGetCurrent", "cuCtxGetDevice")],
        *[(CUDA, x, False) for x in ("cuDeviceGetAttribute", "cuModuleLoadData", "cuLaunchKernel")],
        *[(CUDA, x, True) for x in ("cuModuleGetFunction", "cuFuncSetAttribute")],
        (CUDA, "cuTensorMapEncodeTiled", False),
        *[(ROCM, x, False) for x in ("hipRuntimeGetVersion", "hipGetDevice", "hipSetDevice")],
        *[(ROCM, x, False) for x in ("hipDeviceGetAttribute", "hipGetDevicePropertiesR0600")],
        *[(ROCM, x, False) for x in ("hipModuleLoadData", "hipModuleLaunchKernel")],
        (ROCM, "hipModuleGetFunction", True),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_driver_error_is_reported_and_the_next_call_works(host, function, unloads):
    call = call_for(host, device=1, parameters=(MAP,) if host is CUDA else PARAMETERS)
    record = replace(host, failing=function).run(call, call)
    (error,) = record.of("error")
    assert error.code == INTERNAL
    assert error.message.endswith(f"{function} failed with NAME (999): text")
    assert (record.kinds.count("launch"), record.kinds[-1]) == (1, "launch")
    assert (len(record.of("load")), len(record.of("unload"))) == (1 + unloads, unloads)


MISALIGNED = (1604, 32, 3202, 64)


@on_each_host
def test_misaligned_buffers_go_through_aligned_copies(host):
    calls = [call_for(host, device=1, buffers=x) for x in (MISALIGNED, (1604, 32, 3200, 64))]
    record = host.run(*calls, parameter_bytes=(8, 4, 8, 8))
    seen = [
        (kind, struct.unpack("2Q", x.bytes[2] + x.bytes[0]) if kind == "launch" else x)
        for kind, x in record
        if kind in ("allocate", "copy", "launch")
    ]
    first, second = 2**20, 2**21
    assert seen == [
        ("allocate", (1, 512)),
        ("copy", (first, 1604, 32)),
        ("copy", (first + 256, 3202, 64)),
        ("launch", (first, first + 256)),
        ("copy", (3202, first + 256, 64)),
        ("allocate", (1, 256)),
        ("copy", (second, 1604, 32)),
        ("launch", (second, 3200)),
    ]


@on_each_host
@pytest.mark.parametrize(("live_graphs", "blocks"), [(0, 1), (1, 1), (3, 3)])
def test_memory_for_copies_is_reused_unless_a_live_graph_has_it(host, live_graphs, blocks):
    record = replace(host, captures=live_graphs).run(*[call_for(host, buffers=MISALIGNED)] * 9)
    assert (len(record.of("launch")), len(record.of("allocate"))) == (9, blocks)


@pytest.mark.parametrize(
    ("host", "function"),
    [
        *[(CUDA, x) for x in ("cuMemAlloc_v2", "cuMemcpyDtoDAsync_v2", "cuUserObjectCreate")],
        *[(ROCM, x) for x in ("hipMalloc", "hipMemcpyDtoDAsync", "hipUserObjectCreate")],
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_failed_copy_is_reported_and_the_next_call_works(host, function):
    call = call_for(host, buffers=MISALIGNED)
    record = replace(host, failing=function, captures=1).run(call, call)
    (error,) = record.of("error")
    assert error.message.endswith(f"{function} failed with NAME (999): text")
    assert len(record.of("launch")) == 1


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (replace(ROCM, failing="hipGetStreamDeviceId"), "does not know XLA's stream"),
        (replace(ROCM, soname="libamdhip64.so.5"), "neither libamdhip64.so.7 nor libamdhip64.so.6"),
    ],
)
def test_an_unusable_hip_runtime_is_named(host, message):
    ((_, error),) = host.run(call_for(host))
    assert message in error.message


def on(host, architecture):
    return replace(host, architectures=(architecture,))


@pytest.mark.parametrize(
    ("host", "stamp"),
    [
        (on(CUDA, "sm_86"), {"architecture": "sm_80"}),
        (on(CUDA, "sm_89"), {"architecture": "sm_80"}),
        (on(CUDA, "sm_89"), {"architecture": "sm_86"}),
        (on(CUDA, "sm_120"), {"architecture": "sm_120"}),
        (replace(CUDA, version=12000), {"toolchain": (12, 9)}),
        (replace(CUDA, version=13000), {"toolchain": (12, 8)}),
        (replace(CUDA, version=13000), {"toolchain": (13, 4)}),
        (CUDA, {"shared_bytes": CUDA.shared_bytes}),
        (replace(ROCM, soname="libamdhip64.so.6", version=60_342_134), {}),
        (replace(ROCM, version=60_400_000), {"toolchain": (6, 0)}),
        (on(ROCM, "gfx90a:xnack+"), {"architecture": "gfx90a"}),
        (replace(on(ROCM, "gfx1100"), warp_size=32), {"architecture": "gfx1100", "warp_size": 32}),
    ],
)
def test_a_stamp_that_fits_is_launched(host, stamp):
    assert host.run(call_for(host, stamp=stamp)).kinds[-1] == "launch"


@pytest.mark.parametrize(
    ("host", "binary", "device"),
    [
        (CUDA, "sm_80", "sm_90"),
        (CUDA, "sm_86", "sm_80"),
        (CUDA, "sm_89", "sm_86"),
        (CUDA, "sm_80", "sm_87"),
        (CUDA, "sm_90", "sm_100"),
        (CUDA, "sm_100", "sm_103"),
        (CUDA, "sm_120", "sm_121"),
        (ROCM, "gfx942", "gfx950"),
        (ROCM, "gfx90a", "gfx90"),
        (ROCM, "gfx1100", "gfx1101"),
    ],
)
def test_another_architecture_is_refused(host, binary, device):
    ((_, error),) = on(host, device).run(call_for(host, stamp={"architecture": binary}))
    assert error == (
        FAILED_PRECONDITION,
        f"jax_fused: cannot run kernel: it was compiled for {host.platform} {binary}, but this "
        f"device is {host.platform} {device}. Compile it on this device, or export it with "
        f'target="{device}". '
        'If there is no such target, use implementation="xla".',
    )


@pytest.mark.parametrize(
    ("host", "stamp", "message"),
    [
        (CUDA, vars(STAMPS["rocm"]), "for rocm gfx942, but this device is cuda sm_90. Compile"),
        (ROCM, vars(STAMPS["cuda"]), "for cuda sm_90, but this device is rocm gfx942. Compile"),
        (CUDA, {"toolchain": (13, 4)}, "CUDA 13.4, but this driver is for CUDA 12.4. Update"),
        (ROCM, {"toolchain": (7, 0)}, "version 7, but ROCm 7.1 loads versions 4 to 6. Update"),
        (ROCM, {"toolchain": (3, 0)}, "version 3, but ROCm 7.1 loads versions 4 to 6. Update"),
        (
            replace(ROCM, version=60_342_134),
            {"toolchain": (6, 0)},
            "ROCm 6.3 loads versions 4 to 5",
        ),
        (CUDA, {"warp_size": 64}, "warps of 64 threads, but this device has 32. Use"),
        (ROCM, {"warp_size": 32}, "warps of 32 threads, but this device has 64. Use"),
        (ROCM, {"shared_bytes": 200_001}, "200001 bytes of shared memory, but this device allows"),
        (
            on(CUDA, "sm_86"),
            {"architecture": "sm_80", "shared_bytes": 200_001},
            'this device allows 200000. Export it with target="sm_86".',
        ),
    ],
)
def test_a_stamp_that_does_not_fit_loads_nothing(host, stamp, message):
    ((_, error),) = host.run(call_for(host, stamp=stamp))
    assert error.code == FAILED_PRECONDITION
    assert message in error.message


def test_each_device_of_a_mixed_host_is_checked():
    host = replace(ROCM, architectures=("gfx942", "gfx90a"))
    record = host.run(*(call_for(host, device=device) for device in (0, 1, 0)))
    assert [x for x in record.kinds if x in ("launch", "error")] == ["launch", "error", "launch"]


@pytest.mark.parametrize(
    ("host", "changes", "message"),
    [
        (CUDA, {"programs": 0}, "the number of programs is 0"),
        (CUDA, {"kernel_name": "a\0b"}, "the kernel is not a name"),
        (CUDA, {"parameters": (Pointer(2),)}, "a buffer index is 2, outside 0 to 1"),
        (CUDA, {"parameters": (MAP,), "buffer_bytes": (32, 63)}, "past the end of buffer 1"),
        (CUDA, {"buffers": BUFFERS[:2]}, "planned for 2 buffers, but got 1"),
        (CUDA, {"buffers": (1600, 32, 3200, 48)}, "buffer 1 was planned with 64 bytes, but has 48"),
        (ROCM, {"programs": 2**25}, "more threads than HIP can count"),
        (ROCM, {"parameters": (MAP,)}, "a TMA descriptor, which only NVIDIA GPUs take"),
    ],
)
def test_a_bad_call_launches_nothing(host, changes, message):
    record = host.run(call_for(host, **changes))
    assert "launch" not in record.kinds
    (error,) = record.of("error")
    assert error.code == INVALID_ARGUMENT
    assert message in error.message


@on_each_host
def test_every_truncation_and_changed_byte_is_an_error(host):
    good = call_for(host)
    calls = [
        good._replace(**{name: damaged})
        for name, data in {"plan": good.plan, "image": good.image}.items()
        for i in range(len(data))
        for damaged in (data[:i], data[:i] + bytes([data[i] ^ 4]) + data[i + 1 :])
    ]
    record = host.run(*calls)
    assert record.kinds == ["error"] * len(calls)
    newer = record.of("error")[2 * 8 + 1].message
    assert "format version 6, but this release reads up to version 2. Upgrade" in newer
