"""The blocks of Mamba and Mamba-2, with the sizes and the starting values of their papers."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jax_fused
from jax_fused.flax._checks import check_options

State = tuple[jax.Array, jax.Array]  # The convolution's and the scan's.
# (op, its step, state, *arrays, **options) -> (y, state)
_Run = Callable[..., tuple[jax.Array, jax.Array]]

_SHORTEST_STEP, _LONGEST_STEP = 1e-3, 1e-1
_UNIFORM = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default.


class _Sizes(NamedTuple):
    features: int
    projected: int
    convolved: int
    conv_width: int
    channels: int
    steps: int  # For each token.


class _Block(nnx.Module):
    """What both have around their scan."""

    def __init__(
        self,
        sizes: _Sizes,
        linear: Callable[[int, int], nnx.Linear],
        implementation: str | None,
        rngs: nnx.Rngs,
    ) -> None:
        check_options(implementation=implementation)
        self.implementation = implementation
        self.in_proj = linear(sizes.features, sizes.projected)
        self.out_proj = linear(sizes.channels, sizes.features)
        shape, dtype = (sizes.conv_width, sizes.convolved), self.in_proj.param_dtype
        self.conv_kernel = nnx.Param(_UNIFORM(rngs.params(), shape, dtype))
        self.conv_bias = nnx.Param(jnp.zeros(shape[1], dtype))
        limits = math.log(_SHORTEST_STEP), math.log(_LONGEST_STEP)
        steps = jnp.exp(jax.random.uniform(rngs.params(), [sizes.steps], jnp.float32, *limits))
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(steps)))  # Undoes softplus.
        self.D = nnx.Param(jnp.ones(sizes.steps, jnp.float32))

    def __call__(
        self,
        x: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        state: State | None = None,
        return_state: bool = False,
        sequence_axis: str | tuple[str, ...] | None = None,
    ) -> Any:
        """Takes whole sequences [batch, time, features] to the same shape.

        Args:
          segment_ids, sequence_axis: as for `selective_scan`.
          state: to go on from, as an earlier call or step returned it.
          return_state: also return the state after the last token.
        """
        self._check(x, "[batch, time, features]", 3)
        shared = {"segment_ids": segment_ids, "sequence_axis": sequence_axis}

        def run(op: Callable, _: Callable, state: Any, *arrays: Any, **options: Any) -> Any:
            return op(*arrays, **options, **shared, initial_state=state, return_final_state=True)

        y, state = self._mix(run, x, *_parts(state or (None, None)))
        return (y, state) if return_state else y

    def step(self, x: jax.Array, state: State) -> tuple[jax.Array, State]:
        """Takes one token [batch, features]. A donated state is updated in place."""
        self._check(x, "[batch, features]", 2)

        def run(_: Callable, step: Callable, *arrays: Any, **options: Any) -> Any:
            return step(*arrays, **options)

        return self._mix(run, x, *_parts(state))

    def _check(self, x: jax.Array, legend: str, dimensions: int) -> None:
        if x.ndim != dimensions:
            raise ValueError(f"x has shape {x.shape}. It must be {legend}.")

    def _mix(self, run: _Run, inputs: jax.Array, window: Any, memory: Any) -> tuple:
        raise NotImplementedError

    def _project_in(self, inputs: jax.Array, *cuts: int) -> list[jax.Array]:
        """Each part needs memory of its own, so it splits the kernel where that is the smaller."""
        layer, tokens = self.in_proj, math.prod(inputs.shape[:-1])
        is_plain = type(layer) is nnx.Linear and not layer.use_bias
        if not is_plain or jax.export.is_symbolic_dim(tokens) or tokens <= layer.in_features:
            return jnp.split(layer(inputs), cuts, -1)
        inputs, kernel = layer.promote_dtype((inputs, layer.kernel[...]), dtype=layer.dtype)
        parts = jnp.split(kernel, cuts, -1)
        return [jnp.matmul(inputs, part, precision=layer.precision) for part in parts]

    def _convolve(self, run: _Run, window: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        ops = jax_fused.causal_conv1d, jax_fused.causal_conv1d_step
        arrays = x, self.conv_kernel[...], self.conv_bias[...]
        return run(*ops, window, *arrays, activation="silu", implementation=self.implementation)

    @property
    def _scan_options(self) -> dict[str, Any]:
        steps = {"dt_bias": self.dt_bias[...], "dt_softplus": True}
        return steps | {"implementation": self.implementation}


class Mamba(_Block):
    """Mamba's block, without its residual connection and the norm before it.

    Args:
      features: of the input and the output. The scan has `expand` times as many channels.
      dt_rank: of the projection to the steps. None is `features / 16`, rounded up.
      dtype, param_dtype: as for `nnx.Linear`. `A_log`, `D` and `dt_bias` are always float32.
      implementation: None for the platform's default, "triton", "xla" or "interpret".
    """

    def __init__(
        self,
        features: int,
        *,
        state_size: int = 16,
        conv_width: int = 4,
        expand: int = 2,
        dt_rank: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        _check_sizes(features=features, state_size=state_size, conv_width=conv_width, expand=expand)
        rank, channels = math.ceil(features / 16) if dt_rank is None else dt_rank, expand * features
        _check_sizes(dt_rank=rank)
        linear = _linear(dtype, param_dtype, rngs)
        sizes = _Sizes(features, 2 * channels, channels, conv_width, channels, steps=channels)
        super().__init__(sizes, linear, implementation, rngs)
        self.x_proj, self.dt_proj = linear(channels, rank + 2 * state_size), linear(rank, channels)
        rates = jnp.arange(1, state_size + 1, dtype=jnp.float32)
        self.A_log = nnx.Param(jnp.tile(jnp.log(rates), (channels, 1)))

    def _mix(self, run: _Run, inputs: jax.Array, window: Any, memory: Any) -> tuple:
        x, z = self._project_in(inputs, self.conv_bias.size)
        x, window = self._convolve(run, window, x)
        projected, state_size = self.x_proj(x), self.A_log.shape[-1]
        dt, B_and_C = jnp.split(projected, [projected.shape[-1] - 2 * state_size], -1)
        arrays = x, self.dt_proj(dt), -jnp.exp(self.A_log[...]), *jnp.split(B_and_C, 2, -1)
        ops = jax_fused.selective_scan, jax_fused.selective_scan_step
        y, memory = run(*ops, memory, *arrays, self.D[...], z, **self._scan_options)
        return self.out_proj(y), (window, memory)


class Mamba2(_Block):
    """Mamba-2's block, with its gated norm. The other arguments are `Mamba`'s.

    Args:
      head_size: it must divide the channels.
      groups: of heads, each of which has its own B, C and norm.
      dt_limit: the lowest and the highest step. None for no limit.
    """

    def __init__(
        self,
        features: int,
        *,
        state_size: int = 128,
        head_size: int = 64,
        groups: int = 1,
        conv_width: int = 4,
        expand: int = 2,
        dt_limit: tuple[float, float] | None = None,
        norm_epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        _check_sizes(features=features, state_size=state_size, conv_width=conv_width, expand=expand)
        _check_sizes(head_size=head_size, groups=groups)
        channels = expand * features
        if channels % (head_size * groups):
            raise ValueError(
                f"expand * features = {channels} must be a multiple of head_size={head_size} times "
                f"groups={groups}."
            )
        heads, convolved = channels // head_size, channels + 2 * groups * state_size
        projected = channels + convolved + heads
        sizes = _Sizes(features, projected, convolved, conv_width, channels, steps=heads)
        super().__init__(sizes, _linear(dtype, param_dtype, rngs), implementation, rngs)
        self.groups, self.dt_limit, self.norm_epsilon = groups, dt_limit, norm_epsilon
        rates = jax.random.uniform(rngs.params(), [heads], jnp.float32, 1, 16)
        self.A_log = nnx.Param(jnp.log(rates))
        self.norm_scale = nnx.Param(jnp.ones(channels, param_dtype))

    def _mix(self, run: _Run, inputs: jax.Array, window: Any, memory: Any) -> tuple:
        def split_into(count: int, array: jax.Array) -> jax.Array:
            return array.reshape(*array.shape[:-1], count, array.shape[-1] // count)

        (channels,), (heads,) = self.norm_scale.shape, self.A_log.shape
        z, x, dt = self._project_in(inputs, channels, channels + self.conv_bias.size)
        x, window = self._convolve(run, window, x)
        x, B_and_C = jnp.split(x, [channels], -1)
        B, C = (split_into(self.groups, half) for half in jnp.split(B_and_C, 2, -1))
        arrays = split_into(heads, x), dt, -jnp.exp(self.A_log[...]), B, C, self.D[...]
        ops = jax_fused.ssd_scan, jax_fused.ssd_step
        options = self._scan_options | {"dt_limit": self.dt_limit}
        y, memory = run(*ops, memory, *arrays, split_into(heads, z), **options)
        wide = jnp.promote_types(y.dtype, jnp.float32)
        y = split_into(self.groups, y.reshape(z.shape)).astype(wide)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.norm_epsilon)
        y = (y.reshape(z.shape) * self.norm_scale[...]).astype(z.dtype)
        return self.out_proj(y), (window, memory)


def _check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        try:
            is_size = operator.index(size) > 0
        except TypeError:
            is_size = False
        if not is_size:
            raise ValueError(f"{name}={size!r} must be an integer above 0.")


def _parts(state: Any) -> tuple:
    try:
        window, memory = state
    except (TypeError, ValueError):
        raise ValueError(
            f"state is {type(state).__name__}. Pass the pair that a step returned, or a call with "
            "return_state=True."
        ) from None
    return window, memory


def _linear(dtype: Any, param_dtype: Any, rngs: nnx.Rngs) -> Callable[[int, int], nnx.Linear]:
    if not hasattr(rngs, "params"):
        raise ValueError("A block needs rngs with a params stream, such as nnx.Rngs(0).")
    options = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
    return functools.partial(nnx.Linear, use_bias=False, kernel_init=_UNIFORM, **options)
