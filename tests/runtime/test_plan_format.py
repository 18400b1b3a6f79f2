"""The stored format: calls of each version always run, and no plan can crash the decoder."""

import collections
import os
import pathlib
import random
import re
import struct
import subprocess
import zlib

import jax
import numpy as np
import pytest

import accuracy
import binaries
import jax_fused
from jax_fused._runtime.plan import (
    CALL_TARGET,
    Plan,
    Pointer,
    Scalar,
    Stamp,
    TensorMap,
    call_attributes,
)
from jax_fused._runtime.targets import local_target
from stand_ins import CUDA, FFI, NATIVE, ROCM, Call, built

# Never write these again. They are y = x @ w + hidden @ b + bias in float16, with 24 rows, 16
# inputs, 32 outputs and rank 8, as Triton 3.6 compiled it.
GOLDEN = pathlib.Path(__file__).parent / "golden"
GOLDEN_BYTES = (768, 1024, 384, 512, 64, 1536)
ADDRESSES = [4096 * (i + 1) for i in range(6)]


def golden(target, version=1):
    return {
        name: (GOLDEN / f"v{version}-{target}.{name}").read_bytes() for name in ("plan", "image")
    }


def run_golden(host, target):
    attributes = golden(target)
    buffers = [x for pair in zip(ADDRESSES, GOLDEN_BYTES, strict=True) for x in pair]
    sizes = [parameter.size for parameter in binaries.facts_of(attributes["image"]).parameters]
    record = host.run(Call(**attributes, buffers=buffers), parameter_bytes=sizes)
    assert record.of("load") == [(0, attributes["image"])]
    return record


def test_the_golden_rocm_call_is_launched():
    (launch,) = run_golden(ROCM, "gfx942").of("launch")
    assert launch[1:5] == ("lora_matmul", [1, 1, 1], [256, 1, 1], 8192)
    assert b"".join(launch.bytes) == struct.pack("8Q", *ADDRESSES, 0, 0)


def test_the_golden_cuda_call_is_launched():
    record = run_golden(CUDA, "sm_90")
    (launch,) = record.of("launch")
    assert launch[1:5] == ("lora_matmul_hopper", [1, 1, 1], [256, 1, 1], 139524)
    expected, maps = b"", []
    shapes = [(24, 16), (16, 32), (24, 8), (8, 32), None, (24, 32)]
    for address, shape in zip(ADDRESSES, shapes, strict=True):
        expected += struct.pack("Q", address)
        if shape:
            rows, columns = shape
            expected += struct.pack("15q", ~(1 << 21), *[-1] * 14)
            expected += struct.pack("=3i3q", 1, rows, columns, rows * columns, columns, 1)
            strides = [2 * columns, 2 * rows * columns]
            maps.append((6, 3, [columns, rows, 1], strides, [64, 64, 1], [1, 1, 1]))
    assert b"".join(launch.bytes) == expected + bytes(16)
    assert record.of("tensor_map") == maps


def test_the_golden_call_of_version_2_is_launched():
    """It has every field that is new, a descriptor of bytes, and no real binary."""
    call = Call(**golden("stand-in", 2), buffers=(4096, 64, 8192, 256))
    record = CUDA.run(call, parameter_bytes=(8, 4, 8))
    (launch,) = record.of("launch")
    assert launch[1:5] == ("kernel", [14, 2, 3], [128, 1, 1], 500)
    assert b"".join(launch.bytes) == struct.pack("=QiQ", 4096, 5, 8192)
    assert [x[:2] for x in record.of("attribute")] == [(4, 2), (5, 1), (2, 1), (6, 1)]
    assert record.of("tensor_map") == [(0, 3, [16, 4], [16], [128, 32], [1, 1])]


@pytest.mark.gpu
def test_the_golden_call_computes_on_its_gpu_and_is_refused_on_another():
    jax_fused.register()
    x, w, a, b, bias = accuracy.lora_inputs((24,), 16, 32, 8, "float16").values()
    launch = jax.ffi.ffi_call(CALL_TARGET, jax.ShapeDtypeStruct((24, 32), "float16"))
    here = local_target("rocm" if "gfx" in jax.devices()[0].compute_capability else "cuda")
    for target in ("gfx942", "sm_90"):
        if target == here.architecture:
            y = launch(x, w, x @ a, b, bias, **golden(target))
            accuracy.assert_close(y, x @ w.astype(float) + (x @ a).astype(float) @ b + bias, 2e-3)
        else:
            with pytest.raises(jax.errors.JaxRuntimeError, match=f"{target}, but this device is"):
                np.asarray(launch(x, w, x @ a, b, bias, **golden(target)))


EDGES = [0, 1, 2, 3, 5, 6, 16, 17, 255, 256, 257, 1024, 1025]
EDGES += [2**31, 2**32 - 1, 2**32, 2**63, 2**64 - 1]


def mutated(plan, generator):
    """Mostly under a correct checksum, or the decoder would stop there."""
    body = bytearray(plan[24:])
    for _ in range(generator.choice([1, 1, 1, 2, 5])):
        # Fields past the kernel's name lie at multiples of 8 from the end.
        at = max(len(body) - 8 * generator.randint(1, len(body) // 8 + 1), 0)
        at = generator.choice([at, at, generator.randint(0, len(body))])
        piece = body[at : at + generator.randint(1, 200)]
        word = struct.pack("<Q", generator.choice(EDGES))
        edits = [(8, word)] * 4 + [(1, generator.randbytes(1)), (len(piece), b""), (0, piece)]
        removed, inserted = generator.choice([*edits, (len(body), b"")])
        body[at : at + removed] = inserted
    whole = plan[:16] + struct.pack("<Q", zlib.crc32(body)) + body
    if generator.random() < 0.02:
        at = generator.randrange(24)
        return whole[:at] + generator.randbytes(1) + whole[at + 1 :]
    return whole


def test_no_mutation_of_a_plan_trips_a_sanitizer():
    """Set FUZZ_SEED and FUZZ_PLANS for another or a longer run."""
    tensor_map = TensorMap(0, 9, 3, (8, 4, 1, 1, 1), (2, 16, 64, 64, 64), (64, 32, 1, 1, 1))
    seeds = [
        call_attributes(Plan(stamp, "kernel08", b"image", 7, 1, 128, (64, 64), parameters))["plan"]
        for stamp in (Stamp("cuda", "sm_90", (12, 8), 32, 500), Stamp("rocm", "g", (5, 0), 32, 0))
        for parameters in [(Pointer(1), tensor_map, Scalar(3)), (Pointer(0), Scalar(3))]
    ]
    stamp = Stamp("cuda", "sm_90", (12, 8), 32, 500)
    for parameters in [(tensor_map,) * 16, (tensor_map,) * 17, (Scalar(0),) * 256]:
        seeds.append(
            call_attributes(Plan(stamp, "k", b"image", 1, 0, 32, (64,), parameters))["plan"]
        )
    generator = random.Random(int(os.environ.get("FUZZ_SEED", 0)))
    count = int(os.environ.get("FUZZ_PLANS", 20_000))
    chosen = generator.choices(seeds, [10, 10, 10, 10, 1, 1, 1], k=count)
    plans = seeds + [mutated(seed, generator) for seed in chosen]

    parts = ("launcher", "plan", "staging", "stamp")
    sources = [NATIVE / "run_plans.cc", *(FFI / f"{x}.cc" for x in parts)]
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
    # As one file, the standard headers are compiled once.
    program = built("run_plans", *flags, *(f"-include{x}" for x in sources[1:]), sources[0])
    stream = b"".join(struct.pack("<I", len(plan)) + plan for plan in plans)
    done = subprocess.run([program], input=stream, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")

    outcomes = collections.Counter(re.sub(r"\d+", "N", done.stdout.decode("ascii")).splitlines())
    assert outcomes.total() == len(plans)
    assert outcomes["launched"] > count // 50
    # Every complaint in the decoder's source was reached.
    source = (FFI / "plan.cc").read_text()
    complaints = re.findall(r'(?:Corrupt|Between|Name)\("([^"]+)"', source)
    assert len(complaints) > 20
    assert [x for x in complaints if not any(x in outcome for outcome in outcomes)] == []
