"""Matches a call's arrays to the parameters of its kernel."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jax_fused._device.view import View
from jax_fused._kernel import compat


class Signature(NamedTuple):
    kernel: Any
    arrays: list[str]  # Every array that it takes, in order.
    bundles: dict[str, Any]  # The parameters that take several, and the named tuple for each.


def signature_of(source: str, device_functions: Iterable[str], given: Iterable[str]) -> Signature:
    """A supplied device function may declare the named tuple of a parameter that it shares."""
    kernel, *supplied = map(compat.kernel_named, (source, *device_functions))
    annotations = [item for x in (kernel, *supplied) for item in x.fn.__annotations__.items()]
    bundles = {
        name: annotation
        for name, annotation in annotations
        if name in kernel.arg_names and hasattr(annotation, "_fields") and annotation is not View
    }
    views = [name for name in kernel.arg_names if kernel.fn.__annotations__.get(name) is View]
    arrays = [
        array
        for name in kernel.arg_names
        for array in (bundles[name]._fields if name in bundles else [name] * (name in views))
    ]
    if unknown := [name for name in given if name not in arrays]:
        raise TypeError(f"{kernel.__name__} takes no array {unknown[0]!r}. It takes {arrays}.")
    return Signature(kernel, arrays, bundles)


def bundled(arguments: dict, bundles: dict[str, Any], make: Callable[[str, list], Any]) -> dict:
    """With `make(parameter, its fields)` in the place of those fields. Bundles may share some."""
    fields = {field for bundle in bundles.values() for field in bundle._fields}
    made = {name: make(name, [arguments[x] for x in own._fields]) for name, own in bundles.items()}
    return {name: x for name, x in arguments.items() if name not in fields} | made
