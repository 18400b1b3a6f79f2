"""The file of tuned configs: for each kind of device, what to change in each call of an op."""

import dataclasses
import functools
import hashlib
import json
import os
import pathlib
import shutil
import tempfile
from typing import Any

from jax_fused._runtime import releases, sources
from jax_fused._runtime.targets import Target

Changes = dict[str, dict[str, Any]]  # For each kernel, new values for fields of its config.


@dataclasses.dataclass(frozen=True)
class TuningFile:
    """Its contents as they were read. It is a setting, so that JAX's caches notice a change."""

    digest: str
    data: bytes = dataclasses.field(repr=False, compare=False)
    path: pathlib.Path = dataclasses.field(repr=False, compare=False)

    @classmethod
    def read(cls) -> "TuningFile | None":
        path = _path()
        try:
            data = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return cls(hashlib.sha256(data).hexdigest(), data, path) if data else None

    @functools.cached_property
    def devices(self) -> dict[str, dict[str, dict[str, Changes]]]:
        """By device, release and call."""
        try:
            if _is_nested(found := json.loads(self.data), depth=5):
                return found
            reason = "it is not a table of configs"
        except ValueError as error:
            reason = str(error)
        raise ValueError(f"{self.path} is damaged: {reason}. Restore it, or delete it.")

    def changes(self, target: Target, call: str) -> Changes:
        by_release, release = self.devices.get(_device(target), {}), _release()
        if by_release and release not in by_release:
            releases.warn_once(
                f"{self.path} was tuned with another release of jax_fused or Triton, and is not "
                "used. Run jax_fused.tune again."
            )
        return by_release.get(release, {}).get(call, {})


def store(target: Target, calls: dict[str, Changes]) -> TuningFile | None:
    """Replaces those calls' entries, and keeps all others, also those of a concurrent writer."""
    import fcntl  # Only where kernels run.

    path = _path().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f".{path.name}.lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        devices = file.devices if (file := TuningFile.read()) else {}
        if calls:
            devices.setdefault(_device(target), {}).setdefault(_release(), {}).update(calls)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = pathlib.Path(folder, path.name)
            draft.write_text(json.dumps(devices, indent=1, sort_keys=True) + "\n", "utf-8")
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    return TuningFile.read()


def _path() -> pathlib.Path:
    named = os.environ.get("JAX_FUSED_TUNING_FILE") or "~/.config/jax_fused/tuning.json"
    return pathlib.Path(os.path.expanduser(named))


def _is_nested(value: Any, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, int | None)
    return isinstance(value, dict) and all(_is_nested(x, depth - 1) for x in value.values())


def _device(target: Target) -> str:
    return f"{target.device_kind}, {target.sms} SMs"


def _release() -> str:
    """A config's numbers were checked under this source and this compiler alone."""
    return f"jax_fused {sources.source_digest()[:12]}, Triton {releases.triton_version()}"
