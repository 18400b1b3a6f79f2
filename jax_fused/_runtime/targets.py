"""The GPUs that kernels can be compiled for."""

import dataclasses

import jax

PLATFORMS = ("cuda", "rocm")
RUN_ON_HARDWARE = ("sm_90",)  # Where the tests and the fuzzer have passed.
KIB = 1024
TMA_MULTIPLE = 8  # Elements of 16 bits: TMA needs strides that are multiples of 16 bytes.


class KernelsUnavailableError(RuntimeError):
    """No kernel can run here. The message gives the reason and the fix."""


@dataclasses.dataclass(frozen=True)
class Target:
    architecture: str
    platform: str
    warp_size: int
    shared_memory: int  # Bytes that one program may use.
    sms: int  # SMs, or AMD's compute units. They guide heuristics, but any count is safe.
    clock_tick_ns: int = 1  # Of the clock that tracing reads.
    cuda_driver: int | None = None  # Its major release, if the target is this host's GPU.
    device_kind: str | None = None  # Likewise. Only a target that has one is tuned.

    @property
    def capability(self) -> int:
        return int(self.architecture.removeprefix("sm_"))

    @property
    def even_sms(self) -> int:
        """Rounded down to a multiple of 8, for grids whose sizes tend to be powers of two."""
        return self.sms // 8 * 8 or self.sms

    def most_programs(self, warps: int, on_cuda: int) -> int:
        """Along x. HIP counts the grid in threads."""
        return (2**32 - 1) // (warps * self.warp_size) if self.platform == "rocm" else on_cuda

    @property
    def has_fp8(self) -> bool:
        """Whether an instruction converts e4m3."""
        return self.platform == "cuda" and self.capability >= 89

    @property
    def takes_large_tiles(self) -> bool:
        return self.platform == "cuda" and self.shared_memory >= 160 * KIB


# A named target has the SM count of the card beside it. This host's GPU has its own.
TARGETS = {
    target.architecture: target
    for target in (
        Target("sm_80", "cuda", 32, 163 * KIB, 108),  # A100
        Target("sm_86", "cuda", 32, 99 * KIB, 84),  # A40
        Target("sm_87", "cuda", 32, 163 * KIB, 16),  # Jetson AGX Orin
        Target("sm_89", "cuda", 32, 99 * KIB, 142),  # L40S
        Target("sm_90", "cuda", 32, 227 * KIB, 132),  # H100 SXM, H200
        Target("sm_100", "cuda", 32, 227 * KIB, 148),  # B200
        Target("sm_103", "cuda", 32, 227 * KIB, 148),  # B300
        Target("sm_110", "cuda", 32, 227 * KIB, 20),  # Jetson AGX Thor
        Target("sm_120", "cuda", 32, 99 * KIB, 170),  # RTX 5090
        Target("sm_121", "cuda", 32, 99 * KIB, 48),  # DGX Spark
        Target("gfx90a", "rocm", 64, 64 * KIB, 110, clock_tick_ns=40),  # Half an MI250X
        Target("gfx942", "rocm", 64, 64 * KIB, 304, clock_tick_ns=10),  # MI300X
        Target("gfx950", "rocm", 64, 160 * KIB, 256, clock_tick_ns=10),  # MI355X
        Target("gfx1100", "rocm", 32, 64 * KIB, 96, clock_tick_ns=10),  # RX 7900 XTX
        Target("gfx1201", "rocm", 32, 64 * KIB, 64, clock_tick_ns=10),  # RX 9070 XT
    )
}


def named_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"target={name!r} is not known. Use one of {', '.join(TARGETS)}.")
    return TARGETS[name]


def local_gpus(platform: str) -> list[jax.Device]:
    """Starts JAX's backends, and returns this process's devices of the platform, if any."""
    jax.devices()  # A backend that fails to start must raise, not look absent.
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def local_target(platform: str) -> Target:
    """The one architecture of this process's GPUs."""
    devices = local_gpus(platform)
    names = sorted({architecture_of(device, platform) for device in devices})
    if len(names) != 1:
        found = f"GPUs of several kinds ({', '.join(names)})" if names else f"no {platform} GPU"
        raise KernelsUnavailableError(
            f"this host has {found}. Name the target with jax_fused.compile_for."
        )
    if names[0] not in TARGETS:
        raise KernelsUnavailableError(
            f"there are no kernels for {names[0]}. Use one of {', '.join(TARGETS)}, "
            'or implementation="xla".'
        )
    sms, kind = min((x.core_count, x.device_kind) for x in devices)
    return dataclasses.replace(TARGETS[names[0]], sms=sms, device_kind=kind)


def architecture_of(device: jax.Device, platform: str) -> str:
    capability = device.compute_capability  # "9.0", or "gfx942" with optional ":features".
    return f"sm_{capability.replace('.', '')}" if platform == "cuda" else capability.split(":")[0]
