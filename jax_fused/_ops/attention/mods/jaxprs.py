"""Evaluates the equations of a jaxpr, and hoists those that no argument reaches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jax_fused._op import explicit

_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call")
# They only say how a value is sharded, and a mod is evaluated where that no longer holds.
_SHARDINGS = ("pvary", "reshard", "sharding_constraint")


class UnsupportedError(Exception):
    """Its text names what kernels lack."""


class Program(NamedTuple):
    """A jaxpr without constants."""

    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]


def live(closed: Any) -> Program:
    """Without dead equations. Its constants become its first arguments."""
    jaxpr = closed.jaxpr
    eqns = dce_jaxpr(jaxpr, True, instantiate=True)[0].eqns
    return Program([*jaxpr.constvars, *jaxpr.invars], eqns, jaxpr.outvars)


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def used(program: Program) -> list[Any]:
    """Each variable that it reads."""
    atoms = [atom for eqn in program.eqns for atom in eqn.invars]
    return list(dict.fromkeys(variables([*atoms, *program.outvars])))


def bind(eqn: Any, *operands: Any) -> Sequence[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _only_shards(eqn: Any) -> bool:
    """On a mesh, a gradient reshards a scalar by a sum over no axes."""
    is_empty_sum = eqn.primitive.name == "reduce_sum" and not eqn.params["axes"]
    return is_empty_sum or eqn.primitive.name in _SHARDINGS


def bind_unsharded(eqn: Any, *operands: Any) -> Sequence[Any]:
    if _only_shards(eqn):
        return operands
    operands = tuple(explicit.aligned({str(i): x for i, x in enumerate(operands)}).values())
    cleared = {name: None for name in ("sharding", "out_sharding") if name in eqn.params}
    return bind(eqn.replace(params=eqn.params | cleared), *operands)


def is_identity(eqn: Any) -> bool:
    return _only_shards(eqn) or eqn.primitive.name in ("copy", "name", "stop_gradient")


def evaluate(
    program: Program, arguments: Sequence[Any], apply: Callable[..., Sequence[Any]]
) -> list[Any]:
    """`apply(eqn, *operands)` gives each equation's results. A literal is a NumPy array."""
    values = dict(zip(program.invars, arguments, strict=True))
    for eqn in program.eqns:
        results = apply(eqn, *_values_of(eqn.invars, values))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(_values_of(program.outvars, values))


def _literal(atom: Any) -> np.ndarray:
    return np.asarray(atom.val, atom.aval.dtype)


def _values_of(atoms: Sequence[Any], values: dict) -> Iterator[Any]:
    return (_literal(x) if isinstance(x, Literal) else values[x] for x in atoms)


def callee(eqn: Any) -> Program | None:
    """What a call runs, without any rule for its derivative."""
    if eqn.primitive.name not in _CALLS:
        return None
    inner = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
    inner = getattr(inner, "jaxpr", inner)
    return None if inner.constvars else Program(inner.invars, inner.eqns, inner.outvars)


def hoisted(closed: Any) -> tuple[Program, list[Any]]:
    """Runs now what depends only on the closure, so any primitive may be used there.

    Returns the rest, and the arrays that it takes before its own arguments.
    """
    program, count = live(closed), len(closed.consts)
    known = dict(zip(program.invars, closed.consts, strict=False))
    constants: set[Any] = set()  # Scalars made of literals. A compiler must see them to fold them.
    eqns = []
    for eqn in program.eqns:
        inputs = set(variables(eqn.invars))
        is_known = inputs <= known.keys()
        if is_known:
            known.update(zip(eqn.outvars, bind(eqn, *_values_of(eqn.invars, known)), strict=True))
        if inputs <= constants and not any(x.aval.shape for x in (*eqn.invars, *eqn.outvars)):
            constants.update(eqn.outvars)
        elif is_known:
            continue
        eqns.append(eqn)
    rest = Program(program.invars[count:], eqns, program.outvars)
    captured = [x for x in used(rest) if x in known and x not in constants]
    return rest._replace(invars=[*captured, *rest.invars]), [known[x] for x in captured]
