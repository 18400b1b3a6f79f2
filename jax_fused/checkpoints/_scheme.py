"""What the reader of each library's format gives."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jax_fused import QuantizedWeight

Config = Mapping[str, Any]  # A model's `quantization_config`.
Parts = Mapping[str, np.ndarray]  # One layer's tensors, by how their names end.


@dataclasses.dataclass(frozen=True)
class Scheme:
    """One way to store a layer. A tensor whose name ends in the first of `needed` shows it."""

    convert: Callable[[Parts], QuantizedWeight]
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()


def setting(config: Config, keys: str, allowed: Collection, default: Any = None) -> Any:
    """The first of the `keys` that is set, since releases of a library rename them."""
    key = next((x for x in keys.split() if config.get(x) is not None), keys.split()[0])
    value = default if config.get(key) is None else config[key]
    if (value := value.lower() if isinstance(value, str) else value) not in list(allowed):
        raise ValueError(f"its config has {key}={value!r}. Only {list(allowed)} can be read.")
    return next(x for x in allowed if x == value)  # 4, where JSON has 4.0.


def group_size(value: Any, inputs: int) -> int:
    if value in (None, -1):
        return inputs
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"the config's size of a group or block is {value!r}.")
    return value
