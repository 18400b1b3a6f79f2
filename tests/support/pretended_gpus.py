"""Lets a fresh process choose and plan as if it had GPUs, whose driver is a stand-in."""

import collections
import ctypes
import dataclasses
import json
import os
import re
import types
import warnings

import jax
from jaxlib import gpu_triton

from catalog import LORA

Device = collections.namedtuple(
    "Device", ["local_hardware_id", "compute_capability", "device_kind", "core_count"]
)


def variables_for(host):
    """A stand-in computes nothing, so no kernel could pass its check there."""
    own = {"JAX_PLATFORMS": "cpu", "JAX_FUSED_CHECK_FIRST_USE": "0"}
    return host.variables(platform=host.platform, driver=host.driver) | own


def pretend():
    """Returns the list of what gets registered. XLA's CPU backend takes it in the GPU's place."""
    platform, registered = os.environ["STAND_IN_PLATFORM"], []
    ctypes.CDLL(os.environ["STAND_IN_DRIVER"])
    devices = [
        Device(i, re.sub(r"sm_(\d+)(\d)", r"\1.\2", name), "stand-in", 10 + i)
        for i, name in enumerate(os.environ["STAND_IN_ARCHITECTURES"].split())
    ]
    local_devices, register = jax.local_devices, jax.ffi.register_ffi_target

    def register_on_the_cpu(name, stages, platform):
        register(name, stages, platform="cpu")
        registered.append((name, platform))

    jax.devices = jax.local_devices = lambda backend=None: (
        devices if backend == platform else local_devices(backend=backend)
    )
    jax.ffi.register_ffi_target = register_on_the_cpu
    warnings.simplefilter("always", RuntimeWarning)
    warnings.showwarning = lambda message, *_: print("warning:", message)
    return registered


def lower(implementation=None):
    """Prints what would run."""
    jax.clear_caches()
    try:
        traced = jax.jit(LORA.using(implementation)).trace(**LORA.inputs("float16"))
        text = traced.lower(lowering_platforms=(os.environ["STAND_IN_PLATFORM"],)).as_text()
    except (RuntimeError, ValueError) as error:
        print("error:", error)
    else:
        print("runs:", *re.findall(r"custom_call @(jax_fused|triton)", text) or ["xla"])


@dataclasses.dataclass
class JaxlibLaunch:
    name: str
    warps: int
    shared_bytes: int
    code: str
    grid: list
    parameters: list


def record_jax_triton(set_attribute=setattr):
    """Stands in for the GPU plugin's launcher, and returns the list of what it is handed."""
    launches = []

    def kernel_call(kernel, x, y, z, parameters):
        name, warps, _, shared_bytes, code = kernel[:5]
        launches.append(JaxlibLaunch(name, warps, shared_bytes, code, [x, y, z], parameters))
        return types.SimpleNamespace(to_proto=lambda *_: json.dumps(len(launches)).encode())

    for name, value in {
        "TritonKernel": lambda *fields: fields,
        "TritonKernelCall": kernel_call,
        "create_array_parameter": lambda *_: "pointer",
        "create_scalar_parameter": lambda value, _: value,
        "create_tma_descriptor_parameter": lambda **fields: fields,
        "get_compute_capability": lambda _: 90,
        "get_serialized_metadata": None,
        "get_arch_details": lambda _: "gfx942",
    }.items():
        set_attribute(gpu_triton, name, value)
    return launches
