"""`jax.export`, set up for programs that hold our kernels."""

from collections.abc import Callable
from typing import Any

import jax

from jax_fused._runtime.plan import CALL_TARGET
from jax_fused._runtime.settings import compile_for, current_settings
from jax_fused._runtime.targets import named_target


def export(jitted: jax.stages.Wrapped, *, target: str) -> Callable[..., jax.export.Exported]:
    """Like `jax.export.export`, for the GPU `target`, such as "sm_90". Needs no GPU.

    The kernels' binaries are embedded. A process that calls the result needs `register()`, and a
    GPU of that architecture, but no Triton. Shapes must be fixed, and mesh axes Explicit or
    inside `shard_map`.

        exported = jax_fused.export(jax.jit(f), target="sm_90")(*args)
    """
    exporter = jax.export.export(
        jitted,
        platforms=[named_target(target).platform],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(CALL_TARGET)],
    )

    def export_with(*args: Any, **kwargs: Any) -> jax.export.Exported:
        settings = current_settings()
        if settings.launcher == "jax-triton" or settings.traces:
            raise ValueError(
                "An exported program is launched by the native handler and cannot be traced. "
                'Export it outside trace_programs and use_launcher("jax-triton").'
            )
        with compile_for(target):
            return exporter(*args, **kwargs)

    return export_with
