"""The recipes of docs/mods.md, as users would copy them."""

import re
import types

import jax.numpy as jnp

from programs import ROOT

recipes = types.ModuleType("recipes")
_PAGE = (ROOT / "docs/mods.md").read_text("utf-8")
exec(re.search(r"^```python\n(.*?)^```", _PAGE, re.DOTALL | re.MULTILINE)[1], vars(recipes))


def closing_over(function, **makers):
    """For each keyword, a function makes the mod from the arguments that it names.

    So the arrays in a closure are traced, mapped and differentiated like any other.
    """

    def with_mods(**arguments):
        names = {key: x.__code__.co_varnames[: x.__code__.co_argcount] for key, x in makers.items()}
        mods = {k: x(*(jnp.asarray(arguments[n]) for n in names[k])) for k, x in makers.items()}
        taken = {name for own in names.values() for name in own}
        return function(**{k: x for k, x in arguments.items() if k not in taken}, **mods)

    return with_mods
