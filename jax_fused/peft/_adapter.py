"""`load` and `save`."""

import dataclasses
import json
import math
import os
import pathlib
import re
import statistics
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused.peft import _base_layout, _config, _folder, _kronecker, _parameters, _tensors
from jax_fused.peft._layers import DoRA, ExpertLoRA, Layer, LoKr, LoRA


@dataclasses.dataclass(frozen=True)
class Adapter:
    """What a folder holds.

    Attributes:
      layers: by module name, such as "model.layers.0.self_attn.q_proj". Each has its own scale.
        Those of `target_parameters` are by parameter, as "model.layers.0.mlp.experts.down_proj".
      config: all of adapter_config.json.
    """

    layers: dict[str, Layer]
    config: dict[str, Any]

    def base_weight(
        self, weight: Any, name: str | None = None, *, fan_in_fan_out: bool | None = None
    ) -> Any:
        """A module's `weight` from the base's checkpoint, as the [K, N] that a layer takes.

        That of experts is [E, K, N]. Its columns keep their order, which is also that of b.

        Args:
          name: the module's. In a model that has both Linear and Conv1D layers, it settles the
            layout of any weight that is not square.
          fan_in_fan_out: True if the weight is stored as [K, N], as a Conv1D's is. By default it
            follows from the shapes, the layers' names and the config.

        Raises:
          ValueError: those do not settle the layout, or the weight does not fit the named layer.
        """
        stored = tuple(weight.shape)
        shapes = {k: _tensors.base_shape(layer) for k, layer in self.layers.items()}
        if name is not None and name not in shapes:
            raise ValueError(f"The adapter has no layer {name!r}. One is {next(iter(shapes))!r}.")
        if name is not None and shapes[name] not in (stored, _base_layout.transposed(stored)):
            legend = "[E, K, N]" if len(shapes[name]) == 3 else "[K, N]"
            raise ValueError(
                f"{name} is for {legend} = {shapes[name]}, but the weight is {stored}."
            )
        if fan_in_fan_out is None:
            saved_flag = bool(self.config.get("fan_in_fan_out"))
            fan_in_fan_out = _base_layout.is_fan_in_fan_out(stored, name, shapes, saved_flag)
        return weight if fan_in_fan_out else weight.swapaxes(-2, -1)


def load(folder: str | os.PathLike[str]) -> Adapter:
    """Reads a LoRA, DoRA, LoHa or LoKr adapter of linear layers, and a LoRA of experts too.

    Arrays keep their dtype. It warns of an option that is switched on but is from a newer PEFT than
    this code knows.

    Raises:
      ValueError: a file is damaged, the two do not match, or they use what is not supported.
      OSError: a file is missing or cannot be read.
    """
    try:
        config, tensors = _folder.read(pathlib.Path(folder))
        _config.check(config)
        layers = _described(config, _tensors.to_layers(_config.kind_of(config), tensors))
    except (ValueError, re.error) as error:
        raise ValueError(f"Cannot load the adapter in {folder}: {error}") from None
    if unknown := _config.unknown_options(config):
        warnings.warn(
            f"The adapter in {folder} sets {', '.join(unknown)}, which jax_fused does not know and "
            "does not apply.",
            stacklevel=2,
        )
    return Adapter({name: jax.tree.map(jnp.asarray, x) for name, x in layers.items()}, config)


def save(
    folder: str | os.PathLike[str],
    layers: Mapping[str, Layer],
    *,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Writes a folder that PEFT loads. If that fails, the adapter that was there stays whole.

    Args:
      folder: it is made if need be. Its other files are left alone, and these two keep their modes.
      layers: by name, and all of one kind, but `ExpertLoRA`s may join `LoRA`s. Those, and a `LoRA`
        whose name ends in ".weight", become `target_parameters`.
      config: more for adapter_config.json, such as `base_model_name_or_path`, `task_type`,
        `use_rslora` and `fan_in_fan_out`, or all of a loaded config. The kind, targets, ranks and
        alphas are always those of `layers`.
    """
    try:
        kind = _one_kind(layers)
        tensors = _tensors.to_tensors(_parameters.by_wrapper(layers))
        stored = _tensors.to_layers(kind, tensors)
        checked = {
            name: layer if _parameters.is_parameter(name, layer) else stored[name]
            for name, layer in sorted(layers.items())
        }
        scales = {name: _checked_scale(name, layer) for name, layer in layers.items()}
        written = _config_for(kind, checked, scales, _as_json(config or {}))
        _described(written, stored)
    except ValueError as error:
        raise ValueError(f"Cannot save the adapter to {folder}: {error}") from None
    _folder.write(pathlib.Path(folder), written, tensors)


def _described(config: _config.Config, stored: Mapping[str, Layer]) -> dict[str, Layer]:
    """The layers with the config's names and scales, if PEFT would build just these from it."""
    scaled = {}
    for name, layer in _parameters.by_parameter(config, stored).items():
        if name in stored and (option := _config.leaving_out(config, name)):
            raise ValueError(f"{name} has tensors, but the config's {option} leaves it out.")
        rank, scale = _config.rank_and_scale(config, name)
        if (own := _tensors.rank_of(layer)) not in (rank, None):
            raise ValueError(f"{name} has rank {own}, but the config gives it {rank}.")
        if isinstance(layer, LoKr) and not _kronecker.fits(layer, rank, config):
            raise ValueError(
                f"{name} has other factors than PEFT makes from the rank {rank}, decompose_factor "
                "and decompose_both. It splits every layer by one rule, and factors w2 if and only "
                "if the rank is below half of its longer side."
            )
        scaled[name] = dataclasses.replace(layer, scale=scale)
    return scaled


def _one_kind(layers: Any) -> type:
    kinds = set(map(type, layers.values())) if isinstance(layers, Mapping) else set()
    folded = {LoRA if kind is ExpertLoRA else kind for kind in kinds}
    if len(folded) != 1 or not folded <= set(_config.PEFT_TYPES):
        found = " and ".join(sorted(kind.__name__ for kind in kinds)) or "none"
        raise ValueError(
            "layers must map names to one of LoRA (with or without ExpertLoRA), DoRA, LoHa or "
            f"LoKr, but it has {found}."
        )
    if strays := [name for name in layers if not isinstance(name, str) or not name]:
        raise ValueError(f"{strays[0]!r} is no module name, such as 'model.layers.0.mlp.up_proj'.")
    return folded.pop()


def _checked_scale(name: str, layer: Layer) -> float:
    try:
        if math.isfinite(layer.scale):
            return float(layer.scale)
    except TypeError:
        pass
    raise ValueError(f"{name} has scale={layer.scale!r}. It must be one finite number.")


def _as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(config)))
    except TypeError as error:
        raise ValueError(f"config cannot be written as JSON: {error}") from None


def _config_for(
    kind: type, layers: Mapping[str, Any], scales: Mapping[str, float], given: dict[str, Any]
) -> dict[str, Any]:
    config = {"peft_type": _config.PEFT_TYPES[kind]} | given
    _config.check(config)
    if config["peft_type"] != _config.PEFT_TYPES[kind]:
        raise ValueError(
            f"config is for {config['peft_type']}, but the layers are {kind.__name__}."
        )
    for selection in ("exclude_modules", "layers_pattern", "layers_to_transform"):
        config.pop(selection, None)
    parameters = [name for name, layer in layers.items() if _parameters.is_parameter(name, layer)]
    config["target_modules"] = [name for name in layers if name not in parameters]
    config |= _parameters.options_for(parameters, config)
    if config["peft_type"] == "LORA":
        config["use_dora"] = kind is DoRA
    if kind is LoKr:
        config |= _kronecker.options_for(layers.values(), config)
    ranks = {
        k: _tensors.rank_of(x) or _kronecker.rank_of_whole(x, config) for k, x in layers.items()
    }
    alphas = {name: _alpha(scales[name], _config.divisor(config, ranks[name])) for name in layers}
    config["r"], config["rank_pattern"] = _usual_and_exceptions(ranks)
    config[_config.alpha_key(config)], config["alpha_pattern"] = _usual_and_exceptions(alphas)
    return config


def _alpha(scale: float, divisor: float) -> float:
    """An integer where one gives the very same scale, since some readers take no other."""
    whole = round(scale * divisor)
    return whole if whole / divisor == scale else scale * divisor


def _usual_and_exceptions(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    def pattern(name: str) -> str:
        """Older PEFT takes no `^`, so it is only for a name that would match another layer."""
        is_plain = re.fullmatch(r"[\w.]+", name)
        is_unique = is_plain and sum(_config.matches(name, other) for other in values) == 1
        return name if is_unique else f"^{re.escape(name)}"

    usual = statistics.mode(values.values())
    return usual, {pattern(name): x for name, x in values.items() if x != usual}
