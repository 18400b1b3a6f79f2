"""`add_adapters`."""

import copy
import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

import jax_fused
from jax_fused import peft
from jax_fused.flax._checks import check_options
from jax_fused.flax._experts import ExpertProjection
from jax_fused.flax._kernels import Quantizer, dtype_of, is_quantized, quantize_kernel
from jax_fused.flax._linear import AdaptedLinear, Layer, Linear, as_matrices, matrix_shape

_KINDS = ("lora", "dora", "loha")


def add_adapters(
    model: nnx.Module,
    rank: int | None = None,
    *,
    targets: Sequence[str] | None = None,
    kind: Literal["lora", "dora", "loha"] | None = None,
    scale: float | None = None,
    layers: Mapping[str, Layer | peft.ExpertLoRA] | None = None,
    quantize: jax.typing.DTypeLike | None = None,
    group_size: int | None = None,
    dropout_rate: float = 0.0,
    implementation: str | None = None,
    rngs: nnx.Rngs | None = None,
) -> dict[str, AdaptedLinear | ExpertProjection]:
    """Replaces linear layers of a model, in place, with `AdaptedLinear`s. If it raises, none is.

    A layer's name is its path, such as "layers.0.attention.query". New adapters are float32, and
    leave the model's outputs as they were. `nnx.LoRAParam` selects their parameters. The
    `gate_up_proj` and `down_proj` of `Experts` count as linear layers, for LoRA without dropout.

    Flax's own layers cannot run a kernel that is a `QuantizedWeight`. So each of those is replaced
    too, without an adapter if it is no target.

    Args:
      model: its `nnx.Linear`s and `nnx.LinearGeneral`s may be shared, or stacked by `nnx.vmap`.
      rank: of new adapters.
      targets: names, or their last parts, such as "query". None takes every linear layer.
      kind: of new adapters. None is "lora".
      scale: of their updates: `alpha / rank` in PEFT's terms. None is 1.
      layers: adapters that exist, by name, as `peft.load` gives them. Instead of the four above.
      quantize, group_size: `jax_fused.quantize`'s `dtype` and `group_size`, for the kernels of the
        layers that get an adapter. Those then are no `nnx.Param`s.
      dropout_rate, implementation: as for `AdaptedLinear`.
      rngs: for new adapters, and for dropout.

    Returns:
      The layers that got an adapter, by name.
    """
    places = list(_linear_layers(model, "", ()))
    bases = {name: base for name, _, _, base in places}
    if layers is None:
        new = functools.partial(_new_adapter, *_checked(rank, kind, scale, rngs))
        names = _matching(list(bases), targets)
    elif (rank, targets, kind, scale) != (None,) * 4:
        raise ValueError("With layers, leave out rank, targets, kind and scale.")
    elif strays := [name for name in layers if name not in bases]:
        raise ValueError(f"The model has no linear layer {strays[0]!r}. It has {list(bases)}.")
    else:
        names = list(layers)

    if quantize is None and group_size is not None:
        raise ValueError(f"group_size={group_size!r} needs quantize.")
    quantizer = functools.partial(jax_fused.quantize, dtype=quantize, group_size=group_size)  # type: ignore[arg-type]
    bare = [
        k for k, x in bases.items() if k not in names and isinstance(x, Linear) and is_quantized(x)
    ]

    options: dict[str, Any] = {"dropout_rate": dropout_rate, "implementation": implementation}
    added: dict[str, Any] = {}
    by_base: dict[int, Any] = {}
    for name in names + bare:
        if id(base := bases[name]) in by_base:
            if layers is not None and name in layers:
                raise ValueError(f"{name} is a shared layer, and has a second adapter in layers.")
            continue
        try:
            if name in bare:
                by_base[id(base)] = AdaptedLinear(base, None, implementation=implementation)
            else:
                own = base if quantize is None else _quantized(base, quantizer)
                adapter = new(own) if layers is None else layers[name]
                added[name] = by_base[id(base)] = _adapted(own, adapter, rngs, **options)
            if any(isinstance(x, tuple) and held is base for _, x, _, held in places):
                raise ValueError("It is held in a tuple. Use nnx.List.")
        except ValueError as error:
            raise ValueError(f"Cannot adapt {name}: {error}") from None
    for _, holder, key, base in places:
        if id(base) in by_base:
            put = setattr if isinstance(holder, nnx.Module) else type(holder).__setitem__
            put(holder, key, by_base[id(base)])
    return added


def _quantized(base: Any, quantizer: Quantizer) -> Any:
    new = copy.copy(base)
    if not isinstance(base, ExpertProjection):
        quantize_kernel(new, lambda kernel: quantizer(kernel.reshape(matrix_shape(base))))
    elif len(base.out_shape) == 1:
        quantize_kernel(new, quantizer)
    else:  # Gate and up keep their axis, so that I can be sharded.
        quantize_kernel(new, jax.vmap(quantizer, in_axes=-2, out_axes=-2))
    return new


def _adapted(
    base: Any, adapter: Any, rngs: nnx.Rngs | None, **options: Any
) -> AdaptedLinear | ExpertProjection:
    if not isinstance(base, ExpertProjection):
        return AdaptedLinear(base, adapter, **options, rngs=rngs)
    check_options(**options)
    if options["dropout_rate"]:
        raise ValueError("Experts take no dropout_rate. Adapt them in a call of their own.")
    return base.adapted(adapter, options["implementation"])


def _linear_layers(node: Any, prefix: str, ancestors: tuple) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each place that holds one: its name, its holder, its key there, and the layer."""
    if isinstance(node, nnx.Module | dict):
        children = list((vars(node) if isinstance(node, nnx.Module) else node).items())
    else:
        children = list(enumerate(node)) if isinstance(node, list | tuple) else []
    for key, child in children:
        is_bare = isinstance(child, AdaptedLinear | ExpertProjection) and not _has_adapter(child)
        if isinstance(child, Linear) or is_bare:
            yield f"{prefix}{key}", node, key, child
        elif not any(child is x for x in ancestors):
            yield from _linear_layers(child, f"{prefix}{key}.", (*ancestors, node))


def _has_adapter(layer: AdaptedLinear | ExpertProjection) -> bool:
    return bool(layer.names) if isinstance(layer, AdaptedLinear) else layer.a is not None


def _matching(names: list[str], targets: Sequence[str] | None) -> list[str]:
    if not names:
        raise ValueError("The model holds no nnx.Linear or nnx.LinearGeneral without an adapter.")
    if targets is None:
        return names
    if isinstance(targets, str) or not targets:
        raise ValueError(f"targets={targets!r} must be a list of names, or None for all.")
    found = {x: [name for name in names if f".{name}".endswith(f".{x}")] for x in targets}
    if strays := [target for target, matches in found.items() if not matches]:
        raise ValueError(f"The target {strays[0]!r} matches none of {names}.")
    return [name for name in names if any(name in matches for matches in found.values())]


def _checked(rank: Any, kind: Any, scale: Any, rngs: Any) -> tuple[int, str, float, nnx.Rngs]:
    if not isinstance(rank, numbers.Integral) or int(rank) < 1:
        raise ValueError(f"rank={rank!r} must be an integer above 0, unless layers are given.")
    if kind not in (None, *_KINDS):
        raise ValueError(f"kind={kind!r} must be one of {_KINDS}. Pass a LoKr in layers.")
    if not hasattr(rngs, "params"):
        raise ValueError("New adapters need rngs with a params stream, such as nnx.Rngs(0).")
    return int(rank), kind or "lora", 1.0 if scale is None else float(scale), rngs


def _new_adapter(
    rank: int, kind: str, scale: float, rngs: nnx.Rngs, base: Linear | ExpertProjection
) -> Layer | peft.ExpertLoRA:
    """As PEFT starts them: the last factor is 0, and the others are uniform."""
    *stack, inputs, outputs = (
        base.shape if isinstance(base, ExpertProjection) else matrix_shape(base)
    )

    def uniform(rows: int, columns: int) -> jax.Array:
        shape, bound = (*stack, rows, columns), rows**-0.5
        return jax.random.uniform(rngs.params(), shape, jnp.float32, -bound, bound)

    a, b = uniform(inputs, rank), jnp.zeros((*stack, rank, outputs), jnp.float32)
    if isinstance(base, ExpertProjection):
        if kind != "lora":
            raise ValueError(f"Experts take only LoRA, not kind={kind!r}.")
        return peft.ExpertLoRA(a, b, scale)
    if kind == "lora":
        return peft.LoRA(a, b, scale)
    if kind == "loha":
        return peft.LoHa(uniform(inputs, rank), uniform(rank, outputs), a, b, scale)
    w, dtype = as_matrices(base), base.dtype or dtype_of(base)
    w = w.dequantize(dtype) if isinstance(w, jax_fused.QuantizedWeight) else w.astype(dtype)
    return peft.DoRA(a, b, jnp.linalg.norm(w.astype(jnp.float32), axis=-2), scale)
