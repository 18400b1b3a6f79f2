"""`load`: finds a folder's scheme, and gathers the parts of each quantised layer."""

import dataclasses
import os
import pathlib
from collections.abc import Iterator, Mapping

import numpy as np

from jax_fused import QuantizedWeight
from jax_fused.checkpoints import _bitsandbytes, _compressed_tensors, _floats, _gptq
from jax_fused.checkpoints._files import Tensor, json_object, tensors_in
from jax_fused.checkpoints._scheme import Config, Scheme, setting

_METHODS = {
    "bitsandbytes": _bitsandbytes.schemes,
    "gptq": _gptq.gptq_schemes,
    "awq": _gptq.awq_schemes,
    "compressed-tensors": _compressed_tensors.schemes,
    "mxfp4": _floats.mxfp4_schemes,
    "fp8": _floats.fp8_schemes,
}
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# Tensors that mean nothing alone, by how their names end.
_PARTS = (
    ".qweight",
    ".qzeros",
    "g_idx",
    ".weight_packed",
    ".weight_scale",
    "_scale_inv",
    ".absmax",
)


@dataclasses.dataclass(frozen=True)
class _Layer:
    scheme: Scheme
    parts: dict[str, Tensor]

    def read(self) -> QuantizedWeight:
        return self.scheme.convert({end: tensor.read() for end, tensor in self.parts.items()})


class Checkpoint(Mapping[str, np.ndarray | QuantizedWeight]):
    """A model's tensors by name. Each lookup reads one from the disk, and nothing is kept."""

    def __init__(self, folder: pathlib.Path, entries: Mapping[str, Tensor | _Layer]) -> None:
        self._folder, self._entries = folder, entries

    def __getitem__(self, name: str) -> np.ndarray | QuantizedWeight:
        entry = self._entries[name]
        try:
            return entry.read()
        except (LookupError, TypeError, ValueError) as error:
            fault = f"it lacks {error}." if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot read {name} from {self._folder}: {fault}") from error

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def load(folder: str | os.PathLike) -> Checkpoint:
    """Opens a model's safetensors files, one or many. It reads only their headers and the config.

    A quantised layer's parts become one `QuantizedWeight` at "<layer>.weight", with the same codes.
    That is [..., K, N], as the ops take it. Any other tensor is as it was stored, so a plain linear
    layer's is [N, K]. All arrays are NumPy's, for `jax.device_put` to place.

    Args:
      folder: as written by transformers, bitsandbytes, GPTQ, AWQ or compressed-tensors.

    Raises:
      ValueError: if a file is missing, cut short or damaged, or the scheme is not known.
    """
    path = pathlib.Path(folder).expanduser().absolute()
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is no folder. Name the one with the .safetensors files.")
    try:
        return Checkpoint(path, _entries(tensors_in(path), _quantization_config(path)))
    except (AttributeError, TypeError) as error:
        fault = f"its quantization_config has a field of the wrong type ({error})."
        raise ValueError(f"Cannot load {path}: {fault}") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def _quantization_config(folder: pathlib.Path) -> Config:
    model = json_object(folder / "config.json") if (folder / "config.json").exists() else {}
    for part in (model, model.get("text_config") or {}):
        if config := part.get("quantization_config") or part.get("compression_config"):
            return config
    for file, method in _OWN_FILES.items():
        if (folder / file).exists():
            return {"quant_method": method} | json_object(folder / file)
    return {}


def _entries(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor | _Layer]:
    """bitsandbytes needs no config, and its old ones name no method."""
    is_bitsandbytes = not config or config.get("load_in_4bit") or config.get("load_in_8bit")
    method = setting(config, "quant_method", _METHODS, "bitsandbytes" if is_bitsandbytes else None)
    layers = {}
    for scheme in _METHODS[method](config):
        for layer in [
            x.removesuffix(scheme.needed[0]) for x in tensors if x.endswith(scheme.needed[0])
        ]:
            if lost := [layer + end for end in scheme.needed if layer + end not in tensors]:
                raise ValueError(f"{lost[0]} is missing beside {layer}{scheme.needed[0]}.")
            ends = {end for end in scheme.needed + scheme.optional if layer + end in tensors}
            layers[f"{layer}.weight"] = _Layer(scheme, {x: tensors.pop(layer + x) for x in ends})
    for name, tensor in tensors.items():
        is_narrow = tensor.dtype.itemsize == 1 and name.endswith(("weight", "_blocks", "_proj"))
        if is_narrow or name.endswith(_PARTS) or name in layers:
            scheme_name = f"no layer of {method}" if config else "no scheme that a config names"
            raise ValueError(
                f"{name} ({tensor.dtype}) is part of a quantised layer, but fits {scheme_name}. "
                f"config.json's quantization_config may name any of {list(_METHODS)}."
            )
    return dict(sorted((tensors | layers).items()))
