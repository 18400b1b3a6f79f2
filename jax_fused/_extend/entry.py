"""Writes the function that is launched for a user's kernel, compiled or interpreted.

It takes flat arguments. Under vmap it also moves each pointer to its program's element, which is a
fourth axis of the grid.
"""

from typing import Any

import numpy as np
import triton.language as tl

from jax_fused._extend.call import Argument, Call, Constant, Pointer, Scalar
from jax_fused._extend.digest import digest
from jax_fused._kernel import compat

MOST_ALONG_YZ = 65535


class Entry:
    """Its parameters are named by position, so that none can hide a name of the user's."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.parameters: dict[str, Pointer | Scalar] = {}
        self.constants: dict[str, Any] = {}
        self._scope = {"_tl": tl, "_kernel": call.kernel}

        # z takes the elements if it can, since its own size, which is compiled in, is usually 1.
        axis = 2 if call.grid[2] * call.elements <= MOST_ALONG_YZ else 0
        self.grid = tuple(x * call.elements if i == axis else x for i, x in enumerate(call.grid))
        self.folded = (axis, call.grid[axis]) if call.vmaps else None

        body = self._body()
        # Taken again, since the user may have edited a helper between tracing and now.
        self.constants["_digest"] = digest(self._scope, self.constants, self.folded)
        names = [*self.parameters, *(f"{name}: _tl.constexpr" for name in self.constants)]
        name = call.kernel.__name__
        source = "\n    ".join([f"def {name}({', '.join(names)}):", *body]) + "\n"
        self.function = compat.define(source, self._scope, call.kernel.is_gluon())

    def _body(self) -> list[str]:
        lines = ["_element = _tl.program_id(3)"] if self.call.vmaps else []
        for level, vmap in reversed(list(enumerate(self.call.vmaps))):
            size = self._parameter(Scalar.of(vmap.size, np.int32, specialises=False))
            lines += [f"_index_{level} = _element % {size}", f"_element //= {size}"]
        arguments = (f"{name}={self._expression(x)}" for name, x in self.call.arguments)
        return [*lines, f"_kernel({', '.join(arguments)})"]

    def _expression(self, argument: Argument) -> str:
        if isinstance(argument, tuple):
            items = "".join(f"{self._expression(x)}, " for x in argument)
            if type(argument) is tuple:
                return f"({items})"
            self._scope[name := f"_tuple_{len(self._scope)}"] = type(argument)
            return f"{name}({items})"
        terms = [self._parameter(argument)]
        strides = self.call.strides(argument.buffer) if isinstance(argument, Pointer) else []
        for level, stride in enumerate(strides):
            if stride:
                terms.append(f"_index_{level} * {self._parameter(Scalar.of(stride, np.int64))}")
        return " + ".join(terms)

    def _parameter(self, argument: Pointer | Scalar | Constant) -> str:
        name = f"_{len(self.parameters) + len(self.constants)}"
        if isinstance(argument, Constant):
            self.constants[name] = argument.value
        else:
            self.parameters[name] = argument
        return name
