"""The CDI spec of a claim: the file from which the container runtime learns what to put in a container.

Its name follows from the claim's UID alone, so an unprepare can remove it without reading anything.
"""

import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from draplugin.claims.model import AllocatedDevice, is_uid
from draplugin.storage.safe_dir import SafeDir

# The oldest version that has `hostPath` and allows names that start with a digit.
_VERSION = "0.5.0"
_SUFFIX = ".json"
# These tell a container on what terms it has a device. The driver also reads them back if a record is lost.
_ADMIN_ACCESS = "DRA_ADMIN_ACCESS"
_TEXTS = {"share": "DRAPLUGIN_SHARE", "mps": "DRAPLUGIN_MPS", "gpu_direct": "DRAPLUGIN_GPU_DIRECT"}
_NUMBERS = {"time_slice": "DRAPLUGIN_TIME_SLICE", "memory": "DRAPLUGIN_MEMORY_BYTES", "shares": "DRAPLUGIN_SHARES"}
_terms_of = attrgetter("admin_access", *_TEXTS, *_NUMBERS)
HOOK = "nvidia-cdi-hook"
# A hook is root on the host. If it has no environment, runc 1.1 gives it the container's (CVE-2025-23266).
HOOK_ENV = ("NVIDIA_CTK_DEBUG=false",)

Edits = dict[str, list[Any]]
_METADATA = ".metadata"


@dataclass(frozen=True)
class Specs:
    folder: SafeDir
    driver_name: str

    @property
    def _kind(self) -> str:
        return f"draplugin.{self.driver_name}/claim"

    @property
    def _prefix(self) -> str:
        return f"draplugin.{self.driver_name}-claim_"

    def _name(self, uid: str) -> str:
        return self._prefix + uid + _SUFFIX

    def device_id(self, uid: str, device: str) -> str:
        return f"{self._kind}={uid}-{device}"

    def render(self, uid: str, common: Edits, devices: Mapping[AllocatedDevice, Edits]) -> dict[str, Any]:
        named: dict[str, Edits] = {}
        for allocated, name in spec_names(devices).items():
            named[name] = merged(named.get(name, {}), _terms_as_env(allocated), devices[allocated])
        return {
            "cdiVersion": _VERSION,
            "kind": self._kind,
            "containerEdits": common,
            "devices": [{"name": f"{uid}-{name}", "containerEdits": edits} for name, edits in named.items()],
        }

    def write(self, uid: str, spec: bytes) -> None:
        """Make the file say `spec`. An equal one is left alone: every change makes the runtime reload."""
        if not os.path.isdir(self.folder.path):
            self.folder.path.mkdir(parents=True, exist_ok=True)
        _write_if_changed(self.folder, self._name(uid), spec)

    def allocated_devices(self, uid: str) -> tuple[AllocatedDevice, ...]:
        """The devices in the claim's spec, without the request names; empty if there is no usable spec."""
        try:
            return tuple(
                _allocated(
                    device["name"].removeprefix(f"{uid}-").partition("_")[0], device["containerEdits"].get("env", [])
                )
                for device in json.loads(self._read(uid))["devices"]
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return ()

    def with_hook_env(self, uid: str) -> bytes | None:
        """The spec with an environment on each hook that has none; None if there is no such hook."""
        spec, hooks = self._hooks(uid)
        bare = [hook for hook in hooks if not hook.get("env")]
        for hook in bare:
            hook["env"] = HOOK_ENV
        return json.dumps(spec).encode() if bare else None

    def hook_paths(self) -> set[str]:
        """The programs that any of our specs has the runtime run."""
        return {str(hook.get("path")) for uid in self.uids() for hook in self._hooks(uid)[1]}

    def _hooks(self, uid: str) -> tuple[Any, list[dict[str, Any]]]:
        """The spec, and the hooks in it. A spec that the runtime could not read either has none."""
        try:
            spec = json.loads(self._read(uid))
            hooks = [hook for part in (spec, *spec["devices"]) for hook in part["containerEdits"].get("hooks", [])]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None, []
        return spec, [hook for hook in hooks if isinstance(hook, dict)]

    def _read(self, uid: str) -> bytes:
        try:
            return self.folder.read(self._name(uid))
        except OSError:
            return b""

    def has(self, uid: str) -> bool:
        return os.path.lexists(f"{self.folder.path}/{self._name(uid)}")

    def device_nodes(self, uid: str) -> set[str]:
        """The paths that the spec's devices have in a container."""
        try:
            devices = json.loads(self._read(uid))["devices"]
            return {str(node["path"]) for device in devices for node in device["containerEdits"]["deviceNodes"]}
        except (ValueError, LookupError, TypeError, RecursionError):
            return set()

    def uids(self) -> set[str]:
        return set(filter(is_uid, self.folder.names(self._prefix, _SUFFIX)))

    def remove(self, uid: str) -> None:
        self.folder.remove(self._name(uid))

    def remove_unfinished(self) -> None:
        self.folder.remove_unfinished(self._prefix)


def _write_if_changed(folder: SafeDir, name: str, content: bytes) -> None:
    with suppress(OSError):
        if folder.read(name) == content:
            return
    folder.write(name, content, durable=False, mode=0o644)


def remove_hooks(directory: Path, *, but: Collection[str]) -> None:
    """Removes our copies of NVIDIA's hook, except those at these paths, and then the directory if it is empty."""
    folder = SafeDir(directory)
    for name in (HOOK + rest for rest in folder.names(HOOK)):
        if str(directory / name) not in but:
            folder.remove(name)
    with suppress(OSError):
        directory.rmdir()


def without_mounts(edits: Edits, is_unwanted: Callable[[str], bool]) -> Edits:
    """`is_unwanted` is given a mount's path in the container."""
    kept = [mount for mount in edits.get("mounts", []) if not is_unwanted(mount["containerPath"])]
    return {key: items for key, items in (edits | {"mounts": kept}).items() if items or key != "mounts"}


def merged(*edits: Edits) -> Edits:
    result: Edits = {}
    for part in edits:
        for key, items in part.items():
            earlier = result.get(key, [])
            result[key] = earlier + [item for item in items if item not in earlier]
    return result


def spec_names(allocated_devices: Iterable[AllocatedDevice]) -> dict[AllocatedDevice, str]:
    """What each is called in the spec: gpu-0, and gpu-0_2 if the claim has that device again on other terms."""
    terms: dict[str, list[object]] = {}
    names = {}
    for allocated in sorted(allocated_devices, key=lambda allocated: allocated.admin_access):
        if (its := _terms_of(allocated)) not in (seen := terms.setdefault(allocated.device, [])):
            seen.append(its)
        number = seen.index(its) + 1
        names[allocated] = allocated.device if number == 1 else f"{allocated.device}_{number}"
    return names


def _terms_as_env(allocated: AllocatedDevice) -> Edits:
    terms = {_ADMIN_ACCESS: "true" if allocated.admin_access else ""}
    terms |= {variable: getattr(allocated, name) for name, variable in (_TEXTS | _NUMBERS).items()}
    return {"env": variables} if (variables := [f"{name}={value}" for name, value in terms.items() if value]) else {}


def _allocated(device: str, variables: list[str]) -> AllocatedDevice:
    terms = dict(variable.split("=", 1) for variable in variables)
    fields: dict[str, Any] = {name: terms.get(variable, "") for name, variable in _TEXTS.items()}
    fields |= {name: int(terms.get(variable, 0)) for name, variable in _NUMBERS.items()}
    return AllocatedDevice("", device, _ADMIN_ACCESS in terms, **fields)


@dataclass(frozen=True)
class MetadataFiles:
    """A claim's device metadata files, one for each request, which its spec mounts into containers."""

    folder: SafeDir

    def write(self, uid: str, request: str, content: bytes) -> str:
        """Returns the file's path."""
        _write_if_changed(self.folder, name := f"{uid}.{request}{_METADATA}", content)
        return f"{self.folder.path}/{name}"

    def uids(self) -> set[str]:
        return {name.partition(".")[0] for name in self.folder.names(suffix=_METADATA)}

    def remove(self, uid: str) -> None:
        for request in self.folder.names(f"{uid}.", _METADATA):
            self.folder.remove(f"{uid}.{request}{_METADATA}")
