"""One layer's adapter, of each kind: a pytree of its arrays, which `layer(x, w)` applies."""

import dataclasses
import json
from typing import Any, get_args

import jax

import jax_fused

Factor = jax.Array | tuple[jax.Array, jax.Array]


def _static_scale() -> Any:
    return dataclasses.field(default=1.0, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoRA:
    """The arguments of `lora_matmul`. A call passes its options on."""

    a: jax.Array
    b: jax.Array
    scale: float = _static_scale()

    def __call__(self, x: Any, w: Any, **options: Any) -> jax.Array:
        return jax_fused.lora_matmul(x, w, self.a, self.b, scale=self.scale, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DoRA:
    """The arguments of `dora_matmul`. A call passes its options on."""

    a: jax.Array
    b: jax.Array
    magnitude: jax.Array
    scale: float = _static_scale()

    def __call__(self, x: Any, w: Any, **options: Any) -> jax.Array:
        arrays = self.a, self.b, self.magnitude
        return jax_fused.dora_matmul(x, w, *arrays, scale=self.scale, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoHa:
    """The arguments of `loha_matmul`. A call passes its options on."""

    a1: jax.Array
    b1: jax.Array
    a2: jax.Array
    b2: jax.Array
    scale: float = _static_scale()

    def __call__(self, x: Any, w: Any, **options: Any) -> jax.Array:
        arrays = self.a1, self.b1, self.a2, self.b2
        return jax_fused.loha_matmul(x, w, *arrays, scale=self.scale, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoKr:
    """The arguments of `lokr_matmul`, where a pair `(a, b)` stands for `a @ b`."""

    w1: Factor
    w2: Factor
    scale: float = _static_scale()

    def __call__(self, x: Any, w: Any, **options: Any) -> jax.Array:
        w1, w2 = (
            jax.numpy.matmul(*f, precision="highest") if isinstance(f, tuple) else f
            for f in (self.w1, self.w2)
        )
        return jax_fused.lokr_matmul(x, w, w1, w2, scale=self.scale, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertLoRA:
    """The arguments of `grouped_matmul`: a LoRA for each expert. A call passes its options on."""

    a: jax.Array
    b: jax.Array
    scale: float = _static_scale()

    def __call__(self, x: Any, w: Any, group_sizes: Any, **options: Any) -> jax.Array:
        arrays = group_sizes, self.a, self.b
        return jax_fused.grouped_matmul(x, w, *arrays, scale=self.scale, **options)


Layer = LoRA | DoRA | LoHa | LoKr | ExpertLoRA

for _kind in get_args(Layer):
    jax.export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"jax_fused.peft.{_kind.__name__}",
        serialize_auxdata=lambda static: json.dumps(list(map(float, static))).encode(),
        deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
    )
