"""The accuracy contract as a check, and random inputs for each op."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import contract
import oracles
from contract import rounding
from jax_fused import dot_product_attention, lora_matmul
from programs import UNOPTIMISED, WITH_XLAS_MATMULS


def normal(seed, shape, dtype="float32", scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(jnp.dtype(dtype))


def attention_inputs(
    batch, queries, keys, heads, key_heads, head_size, dtype="float32", value_size=None
):
    return {
        "query": normal(1, (batch, queries, heads, head_size), dtype),
        "key": normal(2, (batch, keys, key_heads, head_size), dtype),
        "value": normal(3, (batch, keys, key_heads, value_size or head_size), dtype),
    }


def paged_inputs(batch, queries, pages, page_size, heads, key_heads, head_size, dtype="float32"):
    pools = attention_inputs(pages, 0, page_size, heads, key_heads, head_size, dtype)
    query = normal(1, (batch, queries, heads, head_size), dtype)
    return {"query": query, "key_pages": pools["key"], "value_pages": pools["value"]}


def shuffled_table(batch, max_pages):
    """For a pool of `batch * max_pages` pages."""
    return np.random.default_rng(0).permutation(batch * max_pages).reshape(batch, -1).astype("i4")


def document_ids(*lengths):
    """[1, total]. A negative length stands for that much padding."""
    ids = [-1 if length < 0 else 1000 - 7 * i for i, length in enumerate(lengths)]
    return np.repeat(np.int32(ids), np.abs(lengths))[None]


def lora_inputs(leading, inputs, outputs, rank, dtype="float32", adapter_dtype=None):
    return {
        "x": normal(1, (*leading, inputs), dtype),
        "w": normal(2, (inputs, outputs), dtype, max(inputs, 1) ** -0.5),
        "a": normal(3, (inputs, rank), adapter_dtype or dtype, max(inputs, 1) ** -0.5),
        "b": normal(4, (rank, outputs), adapter_dtype or dtype, max(rank, 1) ** -0.5),
        "bias": normal(5, (outputs,), adapter_dtype or dtype),
    }


def loss_inputs(leading, inputs, words, rank, dtype="float32", adapter_dtype=None):
    """With a rank of None, there is neither an adapter nor a bias."""
    arrays = lora_inputs(leading, inputs, words, rank or 1, dtype, adapter_dtype)
    arrays["x"] = normal(1, (*leading, inputs), dtype, 3)
    return arrays if rank else {name: arrays[name] for name in "xw"}


def random_labels(shape, words):
    """A fifth are ignored."""
    return np.random.default_rng(0).integers(-(words // 4), words, shape, np.int32)


def multi_lora_inputs(
    leading, inputs, outputs, adapters, rank, dtype="float32", adapter_dtype=None
):
    own = adapter_dtype or dtype
    return lora_inputs(leading, inputs, outputs, 0, dtype, adapter_dtype) | {
        "a": normal(3, (adapters, inputs, rank), own, max(inputs, 1) ** -0.5),
        "b": normal(4, (adapters, rank, outputs), own, max(rank, 1) ** -0.5),
        "scale": normal(6, (adapters,)),
    }


def grouped_inputs(rows, inputs, outputs, groups, rank, dtype="float32", adapter_dtype=None):
    """With a rank of None, there is neither an adapter nor a bias."""
    own = adapter_dtype or dtype
    arrays = {
        "x": normal(1, (rows, inputs), dtype),
        "w": normal(2, (groups, inputs, outputs), dtype, max(inputs, 1) ** -0.5),
    }
    if rank is None:
        return arrays
    stacked = multi_lora_inputs((), inputs, outputs, groups, rank, own)
    return arrays | {
        "a": stacked["a"],
        "b": stacked["b"],
        "bias": normal(5, (groups, outputs), own),
    }


def moe_inputs(leading, choices, width, hidden, experts, rank, dtype="float32", adapter_dtype=None):
    """For a function that `with_flat_adapters` has wrapped."""
    arrays = {
        "x": normal(1, (*leading, width), dtype),
        "expert_weights": normal(6, (*leading, choices), adapter_dtype or dtype),
    }
    for name, sizes in {"gate_up": (width, 2 * hidden), "down": (hidden, width)}.items():
        own = grouped_inputs(0, *sizes, experts, rank, dtype, adapter_dtype)
        arrays |= {f"{name}_{k}".removesuffix("_w"): x for k, x in own.items() if k != "x"}
    return arrays


def with_flat_adapters(layer):
    """It takes `gate_up_a` and `gate_up_b` for the pair, and likewise for `down`."""

    @functools.wraps(layer)
    def function(**arguments):
        for name in (x for x in ("gate_up", "down") if f"{x}_a" in arguments):
            arguments[f"{name}_adapter"] = arguments.pop(f"{name}_a"), arguments.pop(f"{name}_b")
        return layer(**arguments)

    return function


def uneven_sizes(rows, groups, seed=0):
    """They add up to `rows`, and some are 0."""
    generator = np.random.default_rng(seed)
    return generator.multinomial(rows, generator.dirichlet([0.5] * groups)).astype(np.int32)


def random_ids(shape, adapters):
    """Some are one past each end."""
    return np.random.default_rng(0).integers(-1, adapters + 1, shape, np.int32)


def dropout_factors(shape, dropout_rate, dropout_key):
    """What LoRA's dropout multiplies x by, read through an adapter that is the identity."""
    identity = np.eye(shape[-1], dtype="float32")
    arrays = np.ones(shape, "float32"), 0 * identity, identity, identity
    dropout = {"dropout_rate": dropout_rate, "dropout_key": dropout_key}
    return np.asarray(lora_matmul(*arrays, **dropout, precision="highest", implementation="xla"))


def attention_dropout_factors(shape, rate, key, implementation="xla", **options):
    """Reads them off the output: the weights are equal, and each key has its own feature."""
    batch, heads, queries, keys = shape
    out = dot_product_attention(
        jnp.zeros((batch, queries, heads, 8)),
        jnp.zeros((batch, keys, 1, 8)),
        jnp.broadcast_to(jnp.eye(keys)[:, None], (batch, keys, 1, keys)),
        dropout_rate=rate,
        dropout_key=key,
        precision="highest",
        implementation=implementation,
        **options,
    )
    return np.asarray(out).transpose(0, 2, 1, 3) * keys


def dora_inputs(leading, inputs, outputs, rank, dtype="float32", adapter_dtype=None):
    arrays = lora_inputs(leading, inputs, outputs, rank, dtype, adapter_dtype)
    return arrays | {"magnitude": normal(6, (outputs,), adapter_dtype or dtype)}


def loha_inputs(leading, inputs, outputs, ranks, dtype="float32", adapter_dtype=None):
    arrays = lora_inputs(leading, inputs, outputs, ranks[0], dtype, adapter_dtype)
    arrays["a1"], arrays["b1"] = arrays.pop("a"), arrays.pop("b")
    return arrays | {
        "a2": normal(6, (inputs, ranks[1]), adapter_dtype or dtype),
        "b2": normal(7, (ranks[1], outputs), adapter_dtype or dtype, max(ranks[1], 1) ** -0.5),
    }


def lokr_inputs(leading, first, second, dtype="float32", adapter_dtype=None):
    arrays = lora_inputs(leading, *np.multiply(first, second).tolist(), 1, dtype, adapter_dtype)
    del arrays["a"], arrays["b"]
    return arrays | {
        name: normal(seed, shape, adapter_dtype or dtype, max(shape[0], 1) ** -0.5)
        for seed, name, shape in [(6, "w1", first), (7, "w2", second)]
    }


def scan_inputs(batch, length, channels, state, groups=None, dtype="float32"):
    """For dt_softplus=True. The steps are small, so that a state lasts over many chunks."""
    per_step, per_group = (
        (batch, length, channels),
        (batch, length, *[groups] * bool(groups), state),
    )
    return {
        "x": normal(1, per_step, dtype),
        "dt": normal(2, per_step, dtype),
        "A": -np.exp(normal(3, (channels, state))),
        "B": normal(4, per_group, dtype),
        "C": normal(5, per_group, dtype),
        "D": normal(6, (channels,)),
        "z": normal(7, per_step, dtype),
        "dt_bias": normal(8, (channels,)) - 3,
        "initial_state": normal(9, (batch, channels, state)),
    }


def ssd_inputs(batch, length, heads, head_size, state, groups=None, dtype="float32"):
    per_head = scan_inputs(batch, length, heads, state, groups, dtype)
    return per_head | {
        "x": normal(1, (batch, length, heads, head_size), dtype),
        "A": -np.exp(normal(3, (heads,))),
        "z": normal(7, (batch, length, heads, head_size), dtype),
        "initial_state": normal(9, (batch, heads, head_size, state)),
    }


def delta_inputs(batch, length, heads, key_heads, state, width, dtype="float32", by_channel=False):
    """For normalize_qk=True. The decays are slow, so that a state lasts over many chunks."""
    steps = (batch, length, heads)
    return {
        "value": normal(3, (*steps, width), dtype),
        "query": normal(1, (batch, length, key_heads, state), dtype),
        "key": normal(2, (batch, length, key_heads, state), dtype),
        "g": -np.exp(normal(4, (*steps, *[state] * by_channel)) - 4),
        "beta": (1 / (1 + np.exp(normal(5, steps)))).astype(jnp.dtype(dtype)),
        "initial_state": normal(6, (batch, heads, state, width)),
    }


def conv_inputs(batch, length, channels, width, dtype="float32"):
    return {
        "x": normal(1, (batch, length, channels), dtype),
        "weight": normal(2, (width, channels), scale=width**-0.5),
        "bias": normal(3, (channels,)),
        "initial_state": normal(4, (batch, width - 1, channels), dtype),
    }


def during(arrays, steps):
    """`steps` is a slice of time, or an index."""
    timed = (*oracles.PER_STEP, "segment_ids")
    return {name: x[:, steps] if name in timed else x for name, x in arrays.items()}


def at_first_step(arrays):
    """From the inputs of a scan or a convolution to those of its step."""
    arrays = during(arrays, 0)
    return {"state": arrays.pop("initial_state"), **arrays}


def outputs_and_gradients(function, arrays, cotangents):
    outputs, pull_back = jax.vjp(lambda arrays: function(**arrays), arrays)
    return {"outputs": outputs, "gradients": pull_back(cotangents)[0]}


def _shows_tf32(plain, exact):
    """Whether plain JAX's products had TF32's digits, which are those of float16."""
    may_round = jax.default_backend() == "gpu" and jax.default_matmul_precision.value != "highest"
    if not may_round or plain.dtype != np.float32:
        return False
    return np.linalg.norm((plain - exact).ravel()) > 2e-5 * np.linalg.norm(exact.ravel())


def assert_accurate(function, oracle, arrays, *, forward_only=False, loss_scale=1, **options):
    """Each head of every output and gradient is within twice the oracle's own error, plus a few
    roundings of its own size."""
    function, oracle = (functools.partial(f, **options) for f in (function, oracle))
    types, structure = jax.tree.flatten(jax.eval_shape(oracle, **arrays))
    cotangents = structure.unflatten(
        normal(100 + i, t.shape, t.dtype, loss_scale) for i, t in enumerate(types)
    )

    def run(function, arrays, cotangents, compiler_options=None):
        jit = functools.partial(jax.jit, compiler_options=compiler_options)
        if forward_only:
            results = {"outputs": jit(function)(**arrays), "gradients": {}}
        else:
            results = jit(outputs_and_gradients, static_argnums=0)(function, arrays, cotangents)
        outputs = enumerate(jax.tree.leaves(results["outputs"]))
        return jax.device_get({f"output {i}": x for i, x in outputs} | results["gradients"])

    actual = run(function, arrays, cotangents)
    likes = {f"output {i}": x for i, x in enumerate(types)} | arrays
    for name, x in actual.items():
        assert (x.shape, x.dtype) == (likes[name].shape, likes[name].dtype), name
    with jax.enable_x64(), jax.default_device("cpu"):  # A test's share of a GPU is too small.
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), (arrays, cotangents))
        is_small = sum(x.size for x in jax.tree.leaves(wide)) < 2**19
        exact = run(oracle, *wide, UNOPTIMISED if is_small else None)
    assert actual.keys() == exact.keys()

    def violations(plain):
        # A float32 gradient still comes from products in the activations' dtype.
        is_tf32 = _shows_tf32(plain["output 0"], exact["output 0"])
        narrowest = max(rounding(x.dtype) for x in [*types, *jax.tree.leaves(arrays.get("x"))])
        unit = rounding(jnp.float16) if is_tf32 else narrowest
        is_loss = all(rounding(t.dtype) < narrowest for t in types)
        floors = {} if forward_only else contract.cancellation_floors(wide[0], exact, unit)
        for name, x in actual.items():
            # So do a chunked scan's state and a loss.
            from_products = (
                name in floors
                or getattr(oracle.func, "__name__", "") in ("ssd", "delta")
                or is_loss
            )
            with np.errstate(invalid="ignore"):
                plain_error = plain[name] - exact[name]
            if found := contract.violation(
                x,
                exact[name],
                plain_error,
                unit if from_products or is_tf32 else rounding(x.dtype),
                heads=contract.head_axis(name, x),
                floor=floors.get(name, 0),
            ):
                yield f"{'The gradient of ' * (name in floors)}{name} {found}"

    # Plain JAX's error only widens the bound, so a result that passes without it spares a program.
    if any(violations(exact)):
        may_be_tf32 = types[0].dtype == np.float32  # cuBLAS does not always take TF32.
        plain = run(oracle, arrays, cotangents, WITH_XLAS_MATMULS if may_be_tf32 else None)
        found = list(violations(plain))
        assert not found, found[0]


def check_attention(implementation, arrays, **options):
    function = functools.partial(dot_product_attention, implementation=implementation)
    assert_accurate(function, oracles.attention, arrays, return_residual=True, **options)


def assert_close(actual, expected, tolerance=1e-5):
    """Relative to each array's largest finite number. Infinities must match, and NaN fails."""

    def compare(a, e):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        limit = tolerance * np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=limit, equal_nan=False, strict=True)

    jax.tree.map(compare, actual, expected)


def assert_same_bits(actual, expected):
    """NaN fails, or two poisoned outputs that no kernel wrote would be equal."""

    def compare(a, e):
        a, e = np.asarray(a), np.asarray(e)
        assert not np.isnan(a.astype(float)).any()
        np.testing.assert_array_equal(a, e, strict=True)

    jax.tree.map(compare, actual, expected)
