"""Refuses a module's options when it is made, in the words of the op that would get them."""

import functools
from typing import Any

import jax
import numpy as np

import jax_fused


def check_options(**options: Any) -> None:
    """Traces `lora_matmul` with these options. Nothing is compiled or run."""
    matrix, key = np.zeros((1, 1), np.float32), np.zeros(2, np.uint32)
    matmul = functools.partial(jax_fused.lora_matmul, **options)
    jax.eval_shape(matmul, matrix, matrix, matrix, matrix, dropout_key=key)
