"""Asks the shim what it would do on this host. A finding is a key of the report, and its value."""

import concurrent.futures
import contextlib
import importlib.metadata
import os
import platform as host
import re
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax

from jax_fused._report import cases, self_check
from jax_fused._report.text import check_title
from jax_fused._runtime import handler, launchers, releases
from jax_fused._runtime.settings import current_settings
from jax_fused._runtime.targets import (
    PLATFORMS,
    KernelsUnavailableError,
    architecture_of,
    local_gpus,
    local_target,
)

Finding = tuple[str, Any]

_DRIVER_FILES = {
    "/dev/nvidiactl": "jax_fused[cuda13] or [cuda12]",
    "/dev/kfd": "jax_fused[rocm], [rocm7] or [rocm10]",
}
_READY = "ready"


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": host.python_version()}
    for name in ("jax_fused", "jax", "jaxlib", "jax-triton"):
        found[name] = releases.installed_version(name)
    found["triton"] = releases.triton_version()
    for package in importlib.metadata.distributions():
        if re.fullmatch(r"jax.(cuda|rocm)\d+.(plugin|pjrt)", package.name or ""):
            found.setdefault(package.name, package.version)
    return found


def findings(is_all: bool) -> Iterator[Finding]:
    with warnings.catch_warnings(record=True) as warned:
        try:
            yield from _examine_host(is_all)
        except Exception as error:
            yield "faults", f"{type(error).__name__}: {error}"
    for message in dict.fromkeys(str(warning.message) for warning in warned):
        yield "notes", message


def _examine_host(is_all: bool) -> Iterator[Finding]:
    yield "step", "starting JAX's backends"
    if chosen := jax.config.values["jax_platforms"]:  # The references are computed on the CPU.
        jax.config.update("jax_platforms", ",".join(dict.fromkeys([*chosen.split(","), "cpu"])))
    platform = next((name for name in PLATFORMS if local_gpus(name)), "cpu")
    devices = jax.local_devices(backend=platform)
    yield "step", "asking the handler about each device"
    for device in devices:
        yield "devices", _describe(device, platform)
    yield "abi", _abi(platform)

    if platform == "cpu":
        implementation = yield from _without_a_gpu(hides_gpus=bool(chosen))
    else:
        implementation = yield from _with_a_gpu(platform)
    chosen_devices = devices if is_all and platform != "cpu" else devices[:1]
    yield from _check(list(cases.cases(implementation, is_all)), chosen_devices)


def _check(chosen: list[cases.Case], devices: list[jax.Device]) -> Iterator[Finding]:
    with concurrent.futures.ThreadPoolExecutor(2) as threads:  # Beside the kernels' compilation.
        references = [threads.submit(self_check.exact_results, case) for case in chosen]
        for case in chosen:  # Once all are traced, their kernels compile in parallel.
            with contextlib.suppress(Exception):  # The check itself reports any fault.
                self_check.traced(case, jax.device_put(case.arrays, devices[0]))
        for i, (case, reference) in enumerate(zip(chosen, references, strict=True), 1):
            for device in devices:
                title = check_title(case.op, case.variant, case.dtype, str(device))
                yield "step", f"checking {title} ({i} of {len(chosen)})"
                result = self_check.run(case, device, reference.result)
                yield "checks", result
                if result["fault"]:
                    yield "faults", f"{title}: {result['fault']}"


def _describe(device: jax.Device, platform: str) -> dict[str, Any]:
    facts = {"name": str(device), "platform": platform, "kind": device.device_kind}
    if platform == "cpu":
        return facts
    facts["architecture"] = architecture_of(device, platform)
    try:
        verdict = handler.examine(device.local_hardware_id, local_target(platform))
    except KernelsUnavailableError:  # The ABI verdict gives the reason.
        return facts
    if verdict.sms:
        facts["driver"] = releases.dotted((verdict.driver_major, verdict.driver_minor))
        facts |= {"processors": verdict.sms, "shared_memory": verdict.shared_memory}
    return facts


def _abi(platform: str) -> dict[str, str | None]:
    found: dict[str, str | None] = {"ffi_built": None, "ffi_runtime": None}

    def admit() -> None:
        built, runtime = map(releases.dotted, handler.ffi_versions(platform))
        found.update(ffi_built=built, ffi_runtime=runtime)
        if platform == "cpu":
            handler.register_target("jax_fused_check", "cpu", execute="jax_fused_interpret")
        else:
            launchers.require_native(local_target(platform))

    verdict = _status(admit)
    return found | {"verdict": verdict}


def _with_a_gpu(platform: str) -> Generator[Finding, None, str]:
    """Yields findings, and returns the implementation to check."""
    yield (
        "launchers",
        {
            "native": _status(lambda: launchers.require_native(local_target(platform))),
            "jax-triton": _status(lambda: launchers.require_jax_triton(local_target(platform))),
        },
    )
    if platform == "rocm":
        yield "notes", "jax_fused has not been tested on AMD hardware. Trust only the checks above."
    try:
        releases.require_triton(load=True)
        backend = launchers.gpu_backend(current_settings(), platform, None)
    except KernelsUnavailableError as error:
        yield "faults", f"No kernel can run on this GPU: {error}"
        return "xla"
    yield "launcher", backend.launcher
    return "triton"


def _without_a_gpu(hides_gpus: bool) -> Generator[Finding, None, str]:
    hides_gpus |= any(name.endswith("_VISIBLE_DEVICES") for name in os.environ)
    for path, extra in _DRIVER_FILES.items():
        if os.path.exists(path) and not hides_gpus:
            yield "faults", f"This host has {path}, but JAX finds no GPU. Install {extra}."
    yield "notes", "JAX has no GPU here, so the ops run as plain XLA."
    if (status := _status(lambda: releases.require_triton(load=True))) != _READY:
        yield "notes", f"The kernels were not checked in the interpreter: {status}"
        return "xla"
    return "interpret"


def _status(require: Callable[[], Any]) -> str:
    try:
        require()
    except KernelsUnavailableError as error:
        return str(error)
    return _READY
