"""Ambient settings that change what is compiled, and so take part in JAX's cache keys."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax

from jax_fused._abi.targets import TMA_MULTIPLE, Target, named_target


@dataclasses.dataclass(frozen=True)
class Settings:
    target: Target | None = None
    # For tests and benchmarks: skip the Hopper kernels; fill outputs with NaN before a launch.
    portable_only: bool = False
    poison_outputs: bool = False


@dataclasses.dataclass(frozen=True)
class Backend:
    """Where and how one lowering's kernels will run."""

    target: Target
    settings: Settings
    # The interpreter is reached through the handler on a CPU, and by a host callback elsewhere.
    launcher: Literal["handler", "interpreter", "callback"] = "handler"

    @property
    def interpreted(self) -> bool:
        return self.launcher in ("interpreter", "callback")

    def fits_hopper(self, dtype: Any, *row_sizes: int) -> bool:
        """Whether a Hopper kernel can take arrays whose rows have these sizes."""
        has_kernels = self.target.architecture == "sm_90" and not self.settings.portable_only
        is_aligned = all(size % TMA_MULTIPLE == 0 for size in row_sizes)
        return has_kernels and dtype.itemsize == 2 and is_aligned

    def uses_tf32(self, dtype: Any, precision: jax.lax.Precision) -> bool:
        """Whether dots round their float32 operands, as XLA's do on NVIDIA GPUs."""
        is_nvidia = self.target.platform == "cuda" and not self.interpreted
        return is_nvidia and dtype == "float32" and precision != jax.lax.Precision.HIGHEST


_context = jax.make_user_context(Settings())


def current_settings() -> Settings:
    return _context.value


@contextlib.contextmanager
def override_settings(**changes: Any) -> Iterator[None]:
    with _context(dataclasses.replace(current_settings(), **changes)):
        yield


def compile_for(target: str) -> contextlib.AbstractContextManager[None]:
    """Compiles kernels for `target`, such as "sm_90" or "gfx942", instead of this host's GPU.

    It applies to what is traced inside the block and lowered for the target's platform:

        with compile_for("sm_90"):
            lowered = jax.jit(f).trace(x).lower(lowering_platforms=("cuda",))
    """
    return override_settings(target=named_target(target))
