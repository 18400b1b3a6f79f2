"""Every `Kernel` in the package."""

import importlib
import pathlib
import re

import jax_fused
from jax_fused._kernel.kernel import Kernel

PACKAGE = pathlib.Path(jax_fused.__file__).parent


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def declared_kernels():
    paths = (x for x in sorted(PACKAGE.rglob("*.py")) if re.search(r"\bKernel[(,]", x.read_text()))
    modules = (importlib.import_module(module_name(path)) for path in paths)
    found = (x for module in modules for x in vars(module).values() if isinstance(x, Kernel))
    # A variant for other axes keeps its kernel's heuristic.
    return list({(x.source, x.heuristic): x for x in reversed(list(found))}.values())
