"""Writes down what a real NVML answers to discovery and to a poll, usage included.

    python -m tests.gpu.record LIBRARY > FILE

It only reads. A file in tests/fast/recordings is played back to the same code by the fast tests.
"""

import ctypes
import json
import sys
from unittest import mock

import pynvml

from draplugin.gpu.worker.discovery import discover
from draplugin.gpu.worker.watch import watch


def ask(nvml):
    inventory = discover(nvml)
    gpus = {gpu.uuid: gpu.pci_bus_id for gpu in inventory.gpus}
    messages = watch(nvml, gpus, 60)
    # A recording must have every call, however slow.
    with mock.patch("draplugin.gpu.worker.watch._LISTENERS_USAGE_SECONDS", 60):
        readings = next(messages)["readings"]
    messages.close()
    return inventory, readings


def _target(argument):
    """What NVML may write to, if anything."""
    return argument if isinstance(argument, ctypes.Array) else getattr(argument, "_obj", None)


def _key(name, arguments):
    def shown(argument):
        return type(_target(argument)).__name__ if _target(argument) is not None else _stored(argument)

    return f"{name}({', '.join(json.dumps(shown(argument)) for argument in arguments)})"


def _stored(value):
    if isinstance(value, ctypes._Pointer):
        return {"handle": ctypes.cast(value, ctypes.c_void_p).value}
    if isinstance(value, ctypes.Array) and issubclass(value._type_, ctypes.Structure):
        return list(map(_stored, value))
    if isinstance(value, ctypes.Structure):
        return {"struct": type(value).__name__, "bytes": bytes(value).rstrip(b"\0").hex()}
    return list(map(_stored, value)) if isinstance(value, tuple | list) else value


def _loaded(value):
    if isinstance(value, list):
        return list(map(_loaded, value))
    if isinstance(value, dict) and "struct" in value:
        kind = getattr(pynvml, value["struct"])
        return kind.from_buffer_copy(bytes.fromhex(value["bytes"]).ljust(ctypes.sizeof(kind), b"\0"))
    return value


class Recorder:
    def __init__(self, nvml=pynvml):
        self._nvml = nvml
        self.calls = {}

    def __getattr__(self, name):
        def call(*arguments):
            entry = self.calls[_key(name, arguments)] = {}
            try:
                result = getattr(self._nvml, name)(*arguments)
            except pynvml.NVMLError as error:
                entry["error"] = error.value
                raise
            written = [bytes(target).rstrip(b"\0").hex() for target in map(_target, arguments) if target is not None]
            entry |= {"result": _stored(result)} | ({"written": written} if written else {})
            return result

        return call


class Player:
    """A call that was not recorded is a KeyError: record again, or name it as `lacking`."""

    def __init__(self, calls, lacking=()):
        self._calls = calls
        self._lacking = lacking

    def __getattr__(self, name):
        def call(*arguments):
            if name in self._lacking:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            if "error" in (entry := self._calls[_key(name, arguments)]):
                raise pynvml.NVMLError(entry["error"])
            targets = (target for target in map(_target, arguments) if target is not None)
            for target, content in zip(targets, map(bytes.fromhex, entry.get("written", [])), strict=True):
                ctypes.memmove(ctypes.addressof(target), content, len(content))
            return _loaded(entry["result"])

        return call


if __name__ == "__main__":
    ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    ask(recorder := Recorder())
    print(
        "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in recorder.calls.items()) + "\n}"
    )
