"""One pass of the gated delta rule over one shard, as its launches see it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.kernel import Kernel
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.decays import running_sums
from jax_fused._ops.scan.common.tma import four_axes
from jax_fused._ops.scan.delta import configs
from jax_fused._ops.scan.delta.options import Options
from jax_fused._runtime.settings import Backend


@dataclasses.dataclass(frozen=True)
class Call:
    """One pass, with all that its kernels may read."""

    backend: Backend
    options: Options
    arrays: Arrays
    reverse: bool

    @classmethod
    def of(
        cls,
        backend: Backend,
        options: Options,
        arrays: Arrays,
        marks: jax.Array | None,
        *,
        reverse: bool,
    ) -> "Call":
        exponent = None if configs.decays_by_channel(arrays) else arrays["g"]
        chunk = configs.chunk_size(arrays["key"], arrays["value"])
        own = running_sums(backend, arrays["beta"], exponent, marks, chunk)
        own |= {} if marks is None else {"marks": marks}
        return cls(backend, options, arrays | own, reverse)

    def launch(
        self, kernel: Kernel, grid: tuple[int, ...], inputs: dict, outputs: dict, **constants: Any
    ) -> Arrays:
        config = kernel.config(self.backend, self.arrays)
        seen_as = four_axes(kernel, config, inputs | outputs)
        if kernel in (configs.SCAN, configs.GRADIENTS):  # No other has products that TF32 may take.
            constants["tf32"] = self.tf32
        return launch(kernel, self.backend, config, grid, inputs, outputs, seen_as, **constants)

    def first_of(self, *kernels: Kernel) -> Kernel:
        return next(x for x in kernels if x.supports(self.backend, self.arrays))

    def pick(self, *names: str) -> dict[str, jax.Array | None]:
        return {name: self.arrays.get(name) for name in names}

    @property
    def first_state(self) -> jax.Array | None:
        return self.arrays.get("d_final_state" if self.reverse else "initial_state")

    @property
    def values(self) -> jax.Array:
        return self.arrays["d_y" if self.reverse else "value"]

    @property
    def norm_constants(self) -> dict[str, Any]:
        return {"scale": run_time(self.options.scale), "normalize": self.options.normalize_qk}

    @property
    def tf32(self) -> bool:
        assert self.options.precision is not None
        return self.backend.uses_tf32(self.arrays["value"].dtype, self.options.precision)

    @property
    def channel_g(self) -> jax.Array | None:
        return self.arrays["g"] if configs.decays_by_channel(self.arrays) else None

    @property
    def grid(self) -> tuple[int, ...]:
        """Every chunk of every head."""
        batch, groups, heads, chunks = self.arrays["decays"].shape[:4]
        return batch, chunks, groups, heads

    def by_chunk(self, *shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.arrays["decays"].shape[:4], *shape), dtype)

    @property
    def state(self) -> tuple[int, ...]:
        """The shape of one sequence's."""
        *heads, width = self.arrays["value"].shape[2:]
        return (*heads, self.arrays["key"].shape[-1], width)
