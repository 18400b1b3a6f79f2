"""Memory for the interpreter, between poisoned guard bands that expose stray accesses."""

from typing import Any

import numpy as np

_GUARD = 1 << 14  # Entries on each side.


class Guarded:
    """Its contents start as poison too, so an entry that no kernel writes stays NaN."""

    def __init__(self, size: int, dtype: Any) -> None:
        self._whole = _poison(size + 2 * _GUARD, np.dtype("uint8" if dtype == np.bool_ else dtype))
        self.contents = self._whole[_GUARD:-_GUARD]
        self.address = self._whole.ctypes.data + _GUARD * self._whole.itemsize

    def check(self, complaint: str) -> None:
        guards = np.concatenate([self._whole[:_GUARD], self._whole[-_GUARD:]])
        if guards.tobytes() != _poison(2 * _GUARD, guards.dtype).tobytes():
            raise RuntimeError(complaint)


def _poison(size: int, dtype: np.dtype) -> np.ndarray:
    return np.full(size, np.iinfo(dtype).max if dtype.kind in "iu" else np.nan, dtype)
