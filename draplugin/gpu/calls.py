"""How the worker calls NVML. `nvml` is the `pynvml` module, or the fake that has its shape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from draplugin.errors import Problem

_FIXES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load the nvidia kernel module",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "reload the nvidia kernel module, or reboot the node",
    pynvml.NVML_ERROR_NO_PERMISSION: "run the driver privileged",
}
_NOT_AVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    # What an older driver says to a link number, a field or a struct version that it does not have.
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)


@contextmanager
def initialised(nvml: Any) -> Iterator[None]:
    try:
        # Without the flag every GPU is opened at once, which would block the reset of any.
        nvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_ATTACH)
        try:
            yield
        finally:
            nvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        fix = _FIXES.get(error.value, "see whether nvidia-smi works on the node")
        raise Problem(f"NVML does not work ({error}): {fix}") from error


def optional(query: Callable[..., Any], *arguments: object) -> Any:
    """None if this GPU or this driver does not have the query."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_AVAILABLE:
            return None
        raise


def existing(find: Callable[..., Any], *arguments: object) -> Any:
    """None also if there is nothing under that number."""
    try:
        return optional(find, *arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_FOUND:
            return None
        raise


def open_gpu(nvml: Any, uuid: str, bus_id: str | None) -> Any:
    # A search by UUID opens other GPUs on its way, and one of those may be waiting for a reset.
    handle = nvml.nvmlDeviceGetHandleByPciBusId(bus_id) if bus_id else nvml.nvmlDeviceGetHandleByUUID(uuid)
    if nvml.nvmlDeviceGetUUID(handle) != uuid:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return handle
