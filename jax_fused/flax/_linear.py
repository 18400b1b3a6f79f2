"""`AdaptedLinear`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_fused import QuantizedWeight, lora_matmul, peft
from jax_fused.flax._checks import check_options
from jax_fused.flax._kernels import Weight, dtype_of, kernel_of

Layer = peft.LoRA | peft.DoRA | peft.LoHa | peft.LoKr
Linear = nnx.Linear | nnx.LinearGeneral


class AdaptedLinear(nnx.Module):
    """An `nnx.Linear` or `nnx.LinearGeneral` and its adapter, as one fused matmul.

    It holds the base's own `kernel` and `bias`, under those names. The adapter's arrays are
    `nnx.LoRAParam`s, under the names of its fields. The kernel's value may be a `QuantizedWeight`
    of [inputs, outputs], from the start or later.

    Args:
      base: the layer, which gives the dtype and the precision too. Several input or output
        dimensions count as one.
      adapter: a `LoRA`, `DoRA`, `LoHa` or `LoKr` of `jax_fused.peft`, or None for the base alone.
      dropout_rate: of a LoRA's inputs. `eval()` turns it off.
      implementation: None for the platform's default, "triton", "xla" or "interpret".
      rngs: for dropout.
    """

    def __init__(
        self,
        base: Any,
        adapter: Layer | None,
        *,
        dropout_rate: float = 0.0,
        implementation: str | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.in_shape, self.out_shape = feature_shapes(base)
        if getattr(base, "names", ()):
            raise ValueError("base has an adapter already.")
        if not isinstance(adapter, Layer | None):
            kind = type(adapter).__name__
            raise ValueError(f"adapter is {kind}. Pass a linear layer's, from jax_fused.peft.")
        check_options(implementation=implementation, dropout_rate=dropout_rate)
        dropout_rate = float(dropout_rate)
        if dropout_rate and not (hasattr(rngs, "dropout") and isinstance(adapter, peft.LoRA)):
            raise ValueError(
                f"dropout_rate={dropout_rate!r} needs a LoRA, and rngs with a dropout stream."
            )
        *stack, inputs, outputs = matrix_shape(base)
        if adapter and not stack:
            w = jax.ShapeDtypeStruct((inputs, outputs), "f")
            jax.eval_shape(lambda w: adapter(w.T, w), w)  # It names a shape that does not fit.
        self.kernel, self.bias = nnx.data(base.kernel), nnx.data(base.bias)
        self.param_dtype = dtype_of(base)
        self.dtype, self.promote_dtype = base.dtype, base.promote_dtype
        self.precision, self.implementation = base.precision, implementation
        self.dropout_rate, self.deterministic = dropout_rate, False
        self.rngs = nnx.data(rngs.dropout.fork() if dropout_rate and rngs else None)
        leaves, self.structure = jax.tree.flatten_with_path(adapter)
        self.names = tuple(jax.tree_util.keystr(x, simple=True, separator="_") for x, _ in leaves)
        for name, (_, array) in zip(self.names, leaves, strict=True):
            setattr(self, name, nnx.LoRAParam(jnp.asarray(array)))

    @property
    def adapter(self) -> Layer | None:
        """Its present values, as `peft.save` takes them."""
        return jax.tree.unflatten(self.structure, [getattr(self, name)[...] for name in self.names])

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        leading = inputs.shape[: -len(self.in_shape)]
        if inputs.shape != leading + self.in_shape:
            raise ValueError(f"inputs has shape {inputs.shape}. It must end in {self.in_shape}.")
        w, bias = as_matrices(self), None if self.bias is None else self.bias[...]
        if isinstance(w, QuantizedWeight):
            like_w = jnp.zeros((), self.param_dtype)
            x, _, bias = self.promote_dtype((inputs, like_w, bias), dtype=self.dtype)
        else:
            x, w, bias = self.promote_dtype((inputs, w, bias), dtype=self.dtype)
        options: dict[str, Any] = {"implementation": self.implementation}
        if self.rngs is not None and not self.deterministic:
            options |= {"dropout_rate": self.dropout_rate, "dropout_key": self.rngs()}
        x, bias = x.reshape(*leading, w.shape[-2]), None if bias is None else bias.ravel()
        matmul = self.adapter or functools.partial(lora_matmul, a=None, b=None)
        y = matmul(x, w, bias=bias, precision=self.precision, **options)
        y = y.reshape(leading + self.out_shape)
        return y if out_sharding is None else jax.reshard(y, out_sharding)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: True turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


def matrix_shape(layer: Any) -> tuple[int, ...]:
    """[..., K, N], where any leading dimensions stack layers."""
    kernel, (in_shape, out_shape) = kernel_of(layer), feature_shapes(layer)
    sizes = math.prod(in_shape), math.prod(out_shape)
    if not isinstance(kernel, QuantizedWeight):
        return *kernel.shape[: -len(in_shape + out_shape)], *sizes
    if kernel.shape[-2:] != sizes:
        raise ValueError(f"The quantised kernel has shape {kernel.shape}. Quantise it as {sizes}.")
    return kernel.shape


def as_matrices(layer: Any) -> Weight:
    kernel, shape = kernel_of(layer), matrix_shape(layer)
    return kernel if isinstance(kernel, QuantizedWeight) else kernel.reshape(shape)


def feature_shapes(base: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the inputs and the outputs, for a layer that is nothing but one plain matmul."""
    if isinstance(base, AdaptedLinear):
        return base.in_shape, base.out_shape
    if type(base).__call__ not in (nnx.Linear.__call__, nnx.LinearGeneral.__call__):
        raise ValueError(f"{type(base).__name__} is not called as nnx.Linear or LinearGeneral is.")
    for name in ("dot_general", "dot_general_cls", "preferred_element_type", "batch_axis"):
        if getattr(base, name, None) not in (None, jax.lax.dot_general, {}):
            raise ValueError(f"The layer sets {name}, which a fused matmul cannot follow.")
    if isinstance(base, nnx.Linear):
        return (base.in_features,), (base.out_features,)
    if base.axis != tuple(range(-len(base.axis), 0)):
        raise ValueError(f"The layer has axis={base.axis}. It must be the last axes, as -2, -1.")
    return base.in_features, base.out_features
