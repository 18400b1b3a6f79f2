"""Fills the kernel cache on idle cores, while the self-check runs its cases in turn."""

import contextlib
import logging
from typing import Any

import jax

from jax_fused._report import cases, self_check
from jax_fused._runtime.settings import override_settings
from jax_fused._runtime.targets import Target


def compile_share(target_fields: dict[str, Any], is_all: bool, index: int, count: int) -> None:
    """It opens no GPU, which may admit only one process. The check itself reports any fault."""
    jax.config.update("jax_platforms", "cpu")
    logging.disable()
    target = Target(**target_fields)
    # The check is already compiling the first.
    for case in list(cases.cases("triton", is_all))[1 + index :: count]:
        with contextlib.suppress(Exception), override_settings(target=target):
            self_check.traced(case, case.arrays).lower(lowering_platforms=(target.platform,))
