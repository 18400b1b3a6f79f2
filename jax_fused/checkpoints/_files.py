"""Finds a folder's tensors from the headers of its files, and reads one when it is asked for.

The safetensors library cannot give NumPy an fp8 tensor, so this reads the format itself: the
header's length in 8 bytes, the header in JSON, and then the data.
"""

import dataclasses
import json
import math
import pathlib
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
}
_LONGEST_HEADER = 10**8  # The format's own limit.


@dataclasses.dataclass(frozen=True)
class Tensor:
    path: pathlib.Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    version: tuple[int, int]

    def read(self) -> np.ndarray:
        data = np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset)
        if _version(self.path) != self.version:
            raise ValueError(f"{self.path.name} has changed since it was opened. Load it again.")
        return data.reshape(self.shape)


def _version(path: pathlib.Path) -> tuple[int, int]:
    return (found := path.stat()).st_size, found.st_mtime_ns


def json_object(path: pathlib.Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is cut short or is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path.name} holds a {type(found).__name__}, not a JSON object.")
    return found


def tensors_in(folder: pathlib.Path) -> dict[str, Tensor]:
    """Like transformers, it prefers the whole model's file to an index of shards."""
    if (folder / _WHOLE).exists():
        return _header(folder / _WHOLE)
    places = _weight_map(folder / _INDEX) if (folder / _INDEX).exists() else {}
    tensors: dict[str, Tensor] = {}
    for file in sorted(set(places.values())) or _without_an_index(folder):
        if not (folder / file).exists():
            raise ValueError(f"the shard {file} is missing. The download may not have finished.")
        for name, tensor in _header(folder / file).items():
            if name in tensors and name not in places:
                raise ValueError(f"both {tensors[name].path.name} and {file} have {name}.")
            if places.get(name, file) == file:
                tensors[name] = tensor
    if lost := sorted(places.keys() - tensors.keys()):
        raise ValueError(f"{places[lost[0]]} lacks {lost[0]}, which {_INDEX} puts there.")
    return tensors


def _weight_map(path: pathlib.Path) -> dict[str, str]:
    places = json_object(path).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{_INDEX} has no weight_map.")
    for file in places.values():
        if not isinstance(file, str) or pathlib.PurePath(file).name != file:
            raise ValueError(f"{_INDEX} names {file!r}, which is no file of this folder.")
    return places


def _without_an_index(folder: pathlib.Path) -> list[str]:
    """With any shards that the others' names call for. macOS leaves files that start with "._"."""
    files = {path.name for path in folder.glob("[!.]*.safetensors")} - {"adapter_model.safetensors"}
    if not files:
        raise ValueError(
            "it has no model in .safetensors files. A .bin or .pt file is a pickle, which could "
            "run code and is never opened. For an adapter, use jax_fused.peft.load."
        )
    for file in list(files):
        if match := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.safetensors)", file):
            files |= {f"{match[1]}{i + 1:05}{match[2]}" for i in range(int(match[3]))}
    return sorted(files)


def _header(path: pathlib.Path) -> dict[str, Tensor]:
    version = _version(path)
    with open(path, "rb") as file:
        if (first := file.read(8)) == b"version ":
            raise ValueError(f"{path.name} is only a Git LFS pointer. Run `git lfs pull`.")
        start = 8 + int.from_bytes(first, "little")
        if start > min(version[0], _LONGEST_HEADER):
            raise ValueError(f"{path.name} is cut short in its header, or is not safetensors.")
        text = file.read(start - 8)
    tensors, end = {}, start
    try:
        entries = {name: x for name, x in json.loads(text).items() if name != "__metadata__"}
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name} has the dtype {entry['dtype']}, which is not supported")
            dtype, shape = jnp.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
            tensors[name] = Tensor(path, end, dtype, shape, version)
            end += math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [tensors[name].offset - start, end - start]:
                raise ValueError(f"the offsets of {name} do not fit its shape")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"the header of {path.name} cannot be read: {error}.") from None
    if end != version[0]:
        fault = "is cut short" if end > version[0] else "is damaged"
        raise ValueError(f"{path.name} {fault}: it has {version[0]} bytes, and should have {end}.")
    return tensors
