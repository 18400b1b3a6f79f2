"""Ambient settings that change what is compiled, and so take part in JAX's cache keys."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import jax

from jax_fused._runtime.releases import jax_triton_takes_gluon
from jax_fused._runtime.targets import RUN_ON_HARDWARE, TMA_MULTIPLE, Target, named_target
from jax_fused._runtime.tuning import Changes, TuningFile

Launcher = Literal["native", "jax-triton"]


@dataclasses.dataclass(frozen=True)
class Settings:
    target: Target | None = None
    launcher: Launcher | None = None
    checks_bounds: bool = False
    traces: bool = False
    checks_first_use: bool | None = None  # None does on a target that has not run on hardware.
    # For tests and benchmarks: skip the Hopper kernels; fill outputs with NaN before a launch.
    portable_only: bool = False
    poison_outputs: bool = False
    # From `Kernel.override`: a kernel's name, a field of its config, and that field's value.
    config_overrides: tuple[tuple[str, str, Any], ...] = ()
    backend: "Backend | None" = None  # Inside the kernel of a user's op, what that op chose.
    tuning_file: TuningFile | None = None
    recorder: Callable[..., None] | None = None  # Inside `tune`, it is shown each call of an op.


@dataclasses.dataclass(frozen=True)
class Backend:
    """Where and how one lowering's kernels will run."""

    target: Target
    settings: Settings
    # The interpreter is reached through the handler on a CPU, and by a host callback elsewhere.
    launcher: Launcher | Literal["interpreter", "callback"] = "native"
    may_use_xla: bool = False  # No kernel was asked for, so an op's table decides for each shard.
    weights: frozenset[str] = frozenset()  # The op's operands that a scan over layers would stack.
    tuned: tuple[tuple[str, str, Any], ...] = ()  # For this call, in the form of the overrides.
    # For `tune`, which learns from it what a call's kernels offer.
    candidates_seen: dict | None = dataclasses.field(default=None, compare=False, repr=False)
    # `(op, backend, arrays)` to whether the kernels of this call may run. See `first_use`.
    gate: Callable[..., bool] | None = dataclasses.field(default=None, compare=False, repr=False)

    def with_changes(self, changes: Changes) -> "Backend":
        fields = ((name, *field) for name, own in changes.items() for field in own.items())
        return dataclasses.replace(self, tuned=tuple(fields))

    def changes_to(self, name: str, candidates: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """To a heuristic's choice: the explicit ones, or else the tuned ones."""
        explicit, tuned = (
            {field: value for own, field, value in source if own == name}
            for source in (self.settings.config_overrides, self.tuned)
        )
        if self.candidates_seen is not None and not explicit:
            self.candidates_seen.setdefault(name, candidates)
        return explicit or tuned

    @property
    def checks_first_use(self) -> bool:
        """A named target has no device to check on."""
        asked, is_local = self.settings.checks_first_use, self.target.device_kind is not None
        by_default = not self.interpreted and self.target.architecture not in RUN_ON_HARDWARE
        return is_local and (by_default if asked is None else asked)

    @property
    def is_nvidia(self) -> bool:
        return self.target.platform == "cuda" and not self.interpreted

    @property
    def has_own_shared_memory(self) -> bool:
        """Whether a config may have `own_shared_bytes`. jax-triton would launch without them."""
        return self.is_nvidia and self.launcher == "native"

    @property
    def interpreted(self) -> bool:
        return self.launcher in ("interpreter", "callback")

    def fits_sm90(self, dtype: Any, *row_sizes: int) -> bool:
        """Whether a Hopper kernel can take arrays whose rows have these sizes."""
        has_kernels = self.target.architecture == "sm_90" and not self.settings.portable_only
        can_launch = self.launcher != "jax-triton" or jax_triton_takes_gluon()
        is_aligned = all(size % TMA_MULTIPLE == 0 for size in row_sizes)
        return has_kernels and can_launch and dtype.itemsize == 2 and is_aligned

    def uses_tf32(self, dtype: Any, precision: jax.lax.Precision) -> bool:
        """Whether dots round their float32 operands, as XLA's do on NVIDIA GPUs."""
        return self.is_nvidia and dtype == "float32" and precision != jax.lax.Precision.HIGHEST


def _variable(name: str, *allowed: str) -> Any:
    value = os.environ.get(name) or None
    if value is not None and value not in allowed:
        raise ValueError(f"{name}={value!r} is not known. Use {' or '.join(allowed)}, or unset it.")
    return value


def whole_number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise ValueError(f"{variable}={text!r} must be a whole number.")
    return int(text)


_context = jax.make_user_context(
    Settings(
        launcher=_variable("JAX_FUSED_LAUNCHER", *get_args(Launcher)),
        checks_bounds=_variable("JAX_FUSED_CHECK_BOUNDS", "0", "1") == "1",
        checks_first_use={"0": False, "1": True}.get(
            _variable("JAX_FUSED_CHECK_FIRST_USE", "0", "1")
        ),
        tuning_file=TuningFile.read(),
    )
)


def current_settings() -> Settings:
    return _context.value


@contextlib.contextmanager
def override_settings(**changes: Any) -> Iterator[None]:
    with _context(dataclasses.replace(current_settings(), **changes)):
        yield


def use_tuning_file(file: TuningFile | None) -> None:
    """For the whole process, from now on."""
    _context.set_global(dataclasses.replace(_context.get_global(), tuning_file=file))


def compile_for(target: str) -> contextlib.AbstractContextManager[None]:
    """Compiles kernels for `target`, such as "sm_90" or "gfx942", instead of this host's GPU.

    It applies to what is traced inside the block and lowered for the target's platform:

        with compile_for("sm_90"):
            lowered = jax.jit(f).trace(x).lower(lowering_platforms=("cuda",))
    """
    return override_settings(target=named_target(target))


def use_launcher(launcher: Launcher | None) -> contextlib.AbstractContextManager[None]:
    """Chooses what launches the GPU kernels that are traced inside the block.

    "native" is our own handler, and "jax-triton" needs the extra of that name. One that cannot
    serve raises RuntimeError. None takes the first that can. The default is None, or the
    environment variable JAX_FUSED_LAUNCHER.
    """
    if launcher is not None and launcher not in get_args(Launcher):
        raise ValueError(f'launcher={launcher!r} is not known. Use None, "native" or "jax-triton".')
    return override_settings(launcher=launcher)


def check_bounds(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Builds the kernels that are traced inside the block with an assert on each index they use.

    They are much slower. On a GPU, a failed assert prints the array and the axis, and leaves the
    device unusable for the process. Set CUDA_LAUNCH_BLOCKING=1, or the message may be lost.
    JAX_FUSED_CHECK_BOUNDS=1 turns it on by default.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, but got {enabled!r}.")
    return override_settings(checks_bounds=enabled)
