"""Checks the arguments of the scans, the convolution and their steps."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

from jax.typing import ArrayLike

from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation, Request, make_request
from jax_fused._op.rule import Arrays
from jax_fused._op.time_shards import AxisName, TimeShards

MAX_STATE_SIZE = 256

Legends = Mapping[str, str]  # The names of each array's dimensions.


class SequenceKeywords(TypedDict, total=False):
    """For overloads, which differ only in `return_final_state`."""

    initial_state: ArrayLike | None
    segment_ids: ArrayLike | None
    state_indices: ArrayLike | None
    sequence_axis: AxisName | None
    implementation: Implementation | None


class ScanKeywords(SequenceKeywords, total=False):
    dt_bias: ArrayLike | None
    dt_softplus: bool


def checked(
    required: Mapping[str, Any],
    optional: Mapping[str, Any],
    segment_ids: Any = None,
    state_indices: Any = None,
) -> Arrays:
    arrays = checks.float_arrays(required, optional)
    if segment_ids is not None:
        arrays["segment_ids"] = checks.integer_array("segment_ids", segment_ids)
    if state_indices is not None:
        arrays["state_indices"] = checks.indices("state_indices", state_indices)
    if state_indices is not None and segment_ids is not None:
        arrays["segment_ids"] = checks.indices("segment_ids", segment_ids)
    return arrays


def _state_legends(arrays: Arrays, state: str, has_time: bool) -> Legends:
    """`state` is the dimensions of one sequence's."""
    leading = "slots" if "state_indices" in arrays else "b"
    states = dict.fromkeys(["initial_state", "state"], f"{leading} {state}")
    return states | {"state_indices": "documents" if has_time else "b"}


def check_documents(arrays: Arrays, return_final_state: bool, time: TimeShards) -> None:
    """What a scan or the convolution needs beside `state_indices`."""
    if "state_indices" not in arrays:
        return
    if not ("initial_state" in arrays and "segment_ids" in arrays and return_final_state):
        raise ValueError(
            "state_indices needs the pool as initial_state, each token's document as segment_ids, "
            "and return_final_state=True, which returns the pool."
        )
    name, first = next(iter(arrays.items()))
    if first.shape[0] != 1 or time.count > 1:
        raise ValueError(
            f"{name} has shape {first.shape}, over {time.count} shards of time. With "
            "state_indices, pack all documents into one row, whose time is not sharded."
        )


def check_shapes(arrays: Arrays, legends: Legends, *, has_time: bool) -> dict[str, int]:
    """The first array with a dimension sets its size. Returns all sizes."""
    sizes: dict[str, int] = {}
    for name in (name for name in legends if name in arrays):
        dimensions = [x for x in legends[name].split() if has_time or x != "t"]
        legend = f"[{', '.join(dimensions)}]"
        checks.check_shape(name, arrays[name], legend, *map(sizes.get, dimensions))
        sizes.update(zip(dimensions, arrays[name].shape, strict=True))
    return sizes


def check_selective(arrays: Arrays, *, has_time: bool) -> None:
    legends = {"x": "b t d", "dt": "b t d", "z": "b t d", "A": "d n", "D": "d", "dt_bias": "d"}
    _check_scan(arrays, legends, "d n", "channels", has_time)


def check_ssd(arrays: Arrays, *, has_time: bool) -> None:
    legends = {"x": "b t h p", "dt": "b t h", "z": "b t h p", "A": "h", "dt_bias": "h"}
    legends["D"] = "h p" if "D" in arrays and arrays["D"].ndim == 2 else "h"
    _check_scan(arrays, legends, "h p n", "heads", has_time)


def check_delta(arrays: Arrays, *, has_time: bool) -> None:
    legends = {"query": "b t h k", "key": "b t h k", "value": "b t hv v", "beta": "b t hv"}
    legends["g"] = "b t hv k" if arrays["g"].ndim > 2 + has_time else "b t hv"
    sizes = _check_with_state(arrays, legends, "hv k v", has_time)
    if sizes["h"] == 0 or sizes["hv"] % sizes["h"] != 0:
        raise ValueError(
            f"key has {sizes['h']} heads and value has {sizes['hv']}. "
            "The value heads must be a multiple of the key heads, of which there must be some."
        )


def _check_with_state(
    arrays: Arrays, legends: Legends, state: str, has_time: bool
) -> dict[str, int]:
    others = {**_state_legends(arrays, state, has_time), "segment_ids": "b t"}
    sizes = check_shapes(arrays, {**legends, **others}, has_time=has_time)
    pool = arrays.get("state", arrays.get("initial_state"))
    if "state_indices" in arrays and pool is not None and pool.itemsize < 4:
        raise ValueError(f"The pool of states has dtype {pool.dtype}. It must be float32.")
    return sizes


def _check_scan(arrays: Arrays, legends: Legends, state: str, unit: str, has_time: bool) -> None:
    shared = "b t groups n" if arrays["B"].ndim == 3 + has_time else "b t n"
    sizes = _check_with_state(arrays, {**legends, "B": shared, "C": shared}, state, has_time)
    groups, members = sizes.get("groups", 1), arrays["x"].shape[1 + has_time]
    if groups == 0 or members % groups != 0:
        raise ValueError(
            f"B has {groups} groups and x has {members} {unit}. "
            f"The {unit} must be a multiple of the groups, of which there must be some."
        )


def dt_limit(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"dt_limit={value!r} must be (lowest, highest). None turns it off.")
    lowest, highest = (
        x if isinstance(x, float) and math.isinf(x) else checks.static_scalar("dt_limit", x)
        for x in value
    )
    if lowest > highest or lowest == math.inf or highest == -math.inf:
        raise ValueError(f"dt_limit={value!r} leaves no step. It must be (lowest, highest).")
    return float(lowest), float(highest)


def dtype_limit(arrays: Arrays) -> str | None:
    """No kernel sees the ids themselves, so they may have any width."""
    return checks.dtype_limit({name: x for name, x in arrays.items() if x.dtype.kind not in "iu"})


def scan_request(name: str, implementation: Implementation | None, arrays: Arrays) -> Request:
    limit = dtype_limit(arrays)
    if checks.exceeds(state_size := arrays["B"].shape[-1], MAX_STATE_SIZE):
        limit = f"B has state size {state_size}, but kernels take up to {MAX_STATE_SIZE}"
    return make_request(name, implementation, limit)
