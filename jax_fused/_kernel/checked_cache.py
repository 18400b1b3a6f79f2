"""Adds checksums to Triton's own cache, which would serve a truncated cubin as it finds it."""

import hashlib
import itertools
import pathlib
import tempfile
from collections.abc import Callable, Mapping
from typing import TypeVar

import triton
from triton.runtime.cache import FileCacheManager

from jax_fused._runtime import cache, eviction

Compiled = TypeVar("Compiled")
Group = Mapping[str, str]  # The path of each file of one kernel, by name.

_KERNELS_BETWEEN_TRIMS = 32  # A trim visits every file.
_kernels = itertools.count()


class _CheckedCache(FileCacheManager):
    """A group that differs from its checksum is a miss, so Triton compiles and stores it again."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        own = f"{cache.own_folder().name}/triton/{key}"  # Where trimming reaches it.
        super().__init__(key if override or dump else own, override, dump)

    def get_group(self, filename: str) -> Group | None:
        try:
            group = super().get_group(filename)
            stored = pathlib.Path(self.cache_dir, f"{filename}.sha256").read_text()
            eviction.mark_used(self.cache_dir)
            return group if group and stored == _checksum(group) else None
        except (OSError, ValueError):
            return None

    def put_group(self, filename: str, group: Group) -> str:
        self.put(_checksum(group), f"{filename}.sha256")
        return super().put_group(filename, group)


def _checksum(group: Group) -> str:
    contents = (pathlib.Path(group[name]).read_bytes() for name in sorted(group))
    return hashlib.sha256(b"".join(contents)).hexdigest()


def with_checked_cache(compile_now: Callable[[], Compiled]) -> Compiled:
    """Triton cannot compile without a folder, so one that it cannot write gives way to another."""
    if next(_kernels) % _KERNELS_BETWEEN_TRIMS == 0:
        eviction.trim(cache.own_folder())
    knobs = triton.knobs.cache
    with knobs.scope():
        knobs.manager_class = knobs.manager_class or _CheckedCache
        try:
            return compile_now()
        except OSError as error:
            with knobs.scope(), tempfile.TemporaryDirectory() as knobs.dir:
                compiled = compile_now()
            cache.warn_of_unwritable(error)
            return compiled
