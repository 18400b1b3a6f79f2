"""Runs one case under a random transformation, and says what is wrong with its results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import contract
from fuzz import adapters, attention, experts, loss, pages, scans
from fuzz.case import Case, Draw
from jax_fused._runtime.settings import override_settings
from programs import WITH_XLAS_MATMULS

# Each with its share of the cases.
OPS = {
    "attention": (attention.dense, 10),
    "paged": (pages.paged, 2),
    "ragged": (pages.ragged, 3),
    "lora": (adapters.lora, 4),
    "dora": (adapters.dora, 2),
    "loha": (adapters.loha, 1),
    "lokr": (adapters.lokr, 1),
    "multi_lora": (adapters.multi_lora, 2),
    "grouped": (experts.grouped, 3),
    "moe": (experts.moe, 3),
    "cross_entropy": (loss.cross_entropy, 3),
    "selective": (scans.selective, 2),
    "ssd": (scans.ssd, 3),
    "delta": (scans.delta, 4),
    "conv": (scans.conv, 1),
}
_TRANSFORMATIONS = (*["jit"] * 4, "vmap", "vmap", "scan", "checkpoint", "cond", "donate", "slice")
_COPIES = 2  # Under vmap or scan.
_RUNS = 3


@dataclasses.dataclass
class Trial:
    op: str
    draw: Draw
    case: Case
    transformation: str
    stacked: list  # The arrays that have a further axis in front, for vmap or scan.
    trained: list
    settings: dict

    @classmethod
    def drawn(cls, seed, index, implementation, ops=tuple(OPS)):
        draw = Draw(seed, index, is_small=implementation != "triton")
        op = draw.pick(*(name for name in ops for _ in range(OPS[name][1])))
        case = OPS[op][0](draw)
        case.own_options.setdefault("implementation", implementation)
        names, transformation, stacked = list(case.arrays), draw.pick(*_TRANSFORMATIONS), []
        if transformation in ("vmap", "scan") and case.may_stack and names:
            stacked = [name for name in names if draw.chance(0.45)] or names[:1]
        for name in stacked:
            x = case.arrays[name]
            factors = 0.5 ** draw.generator.integers(0, 2, (_COPIES, *x.shape))
            case.arrays[name] = (x * factors).astype(x.dtype)
        trained = draw.pick([], names, names, names, [x for x in names if draw.chance(0.5)])
        trained = [] if case.infers else trained
        settings = {"portable_only": draw.chance(0.25), "poison_outputs": draw.chance(0.5)}
        return cls(op, draw, case, transformation, stacked, trained, settings)

    def __str__(self):
        def shown(x):
            return f"{x.dtype.name}{list(x.shape)}" if hasattr(x, "shape") else x

        case = self.case
        arguments = case.arrays | case.constants | case.options | case.own_options
        text = ", ".join(f"{name}={jax.tree.map(shown, x)}" for name, x in arguments.items())
        switches = [name for name, is_on in self.settings.items() if is_on]
        switches += [case.configs.__name__] * (case.configs is not Case.configs)
        return (
            f"{case.public.__name__}({text}) under {self.transformation} of {self.stacked}, "
            f"training {self.trained}, with {switches}"
        ).replace("'", "")

    def faults(self):
        case = self.case
        constants = case.constants | case.oracle_arrays
        types = jax.eval_shape(self._oracle, case.arrays, constants)
        size = self.draw.smallness()
        cotangents = {k: self.draw.normal(x.shape, size, dtype=x.dtype) for k, x in types.items()}
        given = _filled(case.arrays | cotangents, case.unweighted, lambda _: 0)
        poison = self.draw.pick(np.nan, np.nan, np.inf, -np.inf, None)
        dirty = _filled(given, case.padding, lambda x: poison or jnp.finfo(x.dtype).max)
        run = self._program(dirty)
        first, *others = (run(dirty) for _ in range(_RUNS))
        for name in first.keys() - set(case.unrepeatable):
            if any(x[name].tobytes() != first[name].tobytes() for x in others):
                yield f"{name} differs between runs"
        clean = _filled(
            given, {x: case.padding[x] for x in types if x in case.padding}, lambda _: 0
        )
        yield from self._inaccuracies(first, clean, constants)
        if case.document:
            share = self.draw.pick(1e-10, 0.5) if case.dtype != "float16" else 0.5
            huge = _filled(
                given, case.document, lambda x: np.sign(x) * jnp.finfo(x.dtype).max * share
            )
            yield from self._leaks(first, run(huge))

    def _oracle(self, arrays, constants):
        function = functools.partial(self.case.oracle, **constants, **self.case.options)
        with jax.default_matmul_precision("highest"):
            return self._mapped(function)(arrays)

    def _mapped(self, function, scans=False):
        def by_name(arrays):
            return {f"output {i}": x for i, x in enumerate(jax.tree.leaves(function(**arrays)))}

        def over_copies(arrays):
            own = {name: arrays[name] for name in self.stacked}
            if scans:
                return jax.lax.map(lambda own: by_name(arrays | own), own)
            return jax.vmap(lambda own: by_name(arrays | own))(own)

        return over_copies if self.stacked else by_name

    def _with_gradients(self, function, given, constants, names=None):
        """`given` has the arrays and the cotangents. Gradients go by their array's name."""
        arrays = {name: given[name] for name in self.case.arrays}
        trained = {name: arrays[name] for name in names or self.trained}
        if not trained:
            return function(arrays, constants)
        outputs, pull_back = jax.vjp(lambda own: function(arrays | own, constants), trained)
        return outputs | pull_back({name: given[name] for name in outputs})[0]

    def _transformed(self, arrays, constants):
        case, kind = self.case, self.transformation
        public = functools.partial(case.public, **constants, **case.options, **case.own_options)
        function = self._mapped(public, scans=kind == "scan")
        if kind == "cond":
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, arrays))
            is_taken = jax.lax.optimization_barrier(jnp.bool_(True))
            return jax.lax.cond(is_taken, function, lambda _: zeros, arrays)
        return (jax.checkpoint(function) if kind == "checkpoint" else function)(arrays)

    def _program(self, like):
        """From arrays and cotangents `like` these to the results, all on the host."""
        slices = self.transformation == "slice"  # XLA may then pass misaligned memory.
        donated = (0,) if self.transformation == "donate" else ()

        # With only cuBLAS, XLA fails on such slices in its own products too.
        options = WITH_XLAS_MATMULS if slices else None

        @functools.partial(jax.jit, donate_argnums=donated, compiler_options=options)
        def program(*inputs):
            if slices:
                whole = like, self.case.constants
                inputs = jax.tree.map(lambda x, y: x[1:].reshape(y.shape), inputs, whole)
            with override_settings(**self.settings), self.case.configs():
                return self._with_gradients(self._transformed, *inputs)

        def placed(x):
            return jnp.array(np.pad(x.ravel(), (1, 0), "edge") if slices else x)

        return lambda x: jax.device_get(program(*jax.tree.map(placed, (x, self.case.constants))))

    def _inaccuracies(self, actual, given, constants):
        case = self.case
        names = self.trained and list(case.arrays)  # The floors need the size of every term.
        oracle = jax.jit(functools.partial(self._with_gradients, self._oracle, names=names))
        is_tf32 = case.own_options.get("precision") == "default" and not self.draw.is_small
        unit = contract.rounding(jnp.float16 if is_tf32 else case.dtype)

        def in_float64(noise):
            def widened(x):
                return np.float64(x) * (1 + noise * self.draw.generator.uniform(-1, 1, x.shape))

            wide = jax.tree.map(lambda x: np.float64(x) if x.dtype == case.dtype else x, constants)
            with jax.enable_x64():
                return jax.device_get(oracle(jax.tree.map(widened, given), wide))

        plain, exact = jax.device_get(oracle(given, constants)), in_float64(0)
        nearby = [in_float64(unit / 2) for _ in range(3)]
        inputs = {name: np.float64(given[name]) for name in names}
        floors = contract.cancellation_floors(inputs, exact, unit)
        for name, x in actual.items():
            if (x.shape, x.dtype) != (plain[name].shape, plain[name].dtype):
                yield f"{name} is {x.dtype}{list(x.shape)}"
            elif np.isfinite(plain[name][np.isfinite(exact[name])]).all():  # Within its range.
                samples = [plain, *nearby] if is_tf32 or case.ill_conditioned(name) else [plain]
                error = np.max([np.abs(sample[name] - exact[name]) for sample in samples], 0)
                is_stacked = name in self.stacked or bool(self.stacked and name not in case.arrays)
                heads = contract.head_axis(name, x[0] if is_stacked else x)
                is_narrow = name in floors or is_tf32 or case.ill_conditioned(name)
                floor = floors.get(name, 0)
                if not exact[name].any():  # Only the floor is left, and it is for a typical entry.
                    floor *= case.cancels * np.sqrt(2 * np.log(x.size + 1))
                floor += case.floors.get(name, 0)
                found = contract.violation(
                    x,
                    exact[name],
                    error,
                    unit if is_narrow else contract.rounding(x.dtype),
                    heads=heads and heads + is_stacked,
                    floor=floor,
                )
                if found:
                    yield f"{name} {found}"

    def _leaks(self, before, after):
        for name in before.keys() & self.case.document.keys():
            is_other = np.broadcast_to(~self.case.document[name], before[name].shape)
            old, new = (np.float64(x[name])[is_other] for x in (before, after))
            noise = contract.rounding(self.case.dtype) * (name in self.case.unrepeatable)
            slack = noise * np.abs(old[np.isfinite(old)]).max(initial=0)
            if not np.allclose(new, old, rtol=0, atol=slack, equal_nan=True):
                yield f"{name} changes with the values of another document"


def _filled(arrays, masks, value_for):
    """With `value_for(array)` wherever an array's mask is True."""
    return {
        name: np.where(masks[name], value_for(x), x).astype(x.dtype) if name in masks else x
        for name, x in arrays.items()
    }
