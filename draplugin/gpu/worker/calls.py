"""How the worker calls NVML. `nvml` is the `pynvml` module, or the fake that has its shape."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml

from draplugin.errors import Problem
from draplugin.gpu.mounts import BIND, NODEV, RECURSIVE, REMOUNT, SLAVE, mount, new_namespace, unmount

_FIXES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load the nvidia kernel module",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "reload the nvidia kernel module, or reboot the node",
    pynvml.NVML_ERROR_NO_PERMISSION: "run the driver privileged",
}
# These come from how the node or the pod is set up, and say nothing of the GPU.
SET_UP_ERRORS = (*_FIXES, pynvml.NVML_ERROR_OPERATING_SYSTEM)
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
        nvml.nvmlInit()
        try:
            yield
        finally:
            nvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        fix = _FIXES.get(error.value, "see whether nvidia-smi works on the node")
        raise Problem(f"NVML does not work ({error}): {fix}") from error


@contextmanager
def only_minors(minors: Collection[int], directory: Path = Path("/dev")) -> Iterator[None]:
    """Hides the other GPUs, by mounting their nodes over themselves with `nodev` in this thread's own mount namespace.

    NVML opens every GPU that it can when it starts, and an open GPU can neither be reset nor change its MIG mode. With
    its flag for not opening GPUs, NVML finds none at all. But it does skip a device node that it may not open.
    """
    wanted = {f"nvidia{minor}" for minor in minors}
    others = [node for node in directory.glob("nvidia[0-9]*") if node.name not in wanted]
    if others:
        new_namespace()
        # Our mounts must reach nobody, while the host's unmounts must still reach us.
        mount("", "/", RECURSIVE | SLAVE)
    hidden = []
    try:
        for node in others:
            mount(node, node, BIND)
            hidden.append(node)
            mount("", node, REMOUNT | BIND | NODEV)
        yield
    finally:
        for node in hidden:
            with suppress(OSError):
                unmount(node)


@contextmanager
def initialised_for(
    nvml: Any, bus_ids: Mapping[str, str | None], mask: AbstractContextManager[object]
) -> Iterator[None]:
    """Start NVML with the other GPUs masked. If that fails, start it unmasked, so that no GPU wrongly seems lost."""
    with ExitStack() as stack:
        try:
            stack.enter_context(mask)
            stack.enter_context(initialised(nvml))
            for uuid, bus_id in bus_ids.items():
                open_gpu(nvml, uuid, bus_id)
        except (OSError, Problem, pynvml.NVMLError):
            stack.close()
            stack.enter_context(initialised(nvml))
        yield


def optional(query: Callable[..., Any], *arguments: object) -> Any:
    """None if this GPU or this driver does not have the query."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_AVAILABLE:
            return None
        raise


def if_it_answers(query: Callable[..., Any], *arguments: object) -> Any:
    """An error in one query is no reason to take a GPU out, unless it is about the GPU itself."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


def existing(find: Callable[..., Any], *arguments: object) -> Any:
    """None also if there is nothing under that number."""
    try:
        return optional(find, *arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_FOUND:
            return None
        raise


def field_values(nvml: Any, handle: object, fields: Sequence[int | tuple[int, int]]) -> list[int | None]:
    """In one call. A field is its ID, or that and a scope such as a link's number. None for one that fails."""
    answers = optional(nvml.nvmlDeviceGetFieldValues, handle, fields)
    if answers is None:
        return [None] * len(fields)
    return [int(answer.value.uiVal) if answer.nvmlReturn == pynvml.NVML_SUCCESS else None for answer in answers]


def field_value(nvml: Any, handle: object, field: int) -> int | None:
    return field_values(nvml, handle, [field])[0]


def open_gpu(nvml: Any, uuid: str, bus_id: str | None) -> Any:
    # A search by UUID can take seconds.
    handle = nvml.nvmlDeviceGetHandleByPciBusId(bus_id) if bus_id else nvml.nvmlDeviceGetHandleByUUID(uuid)
    if nvml.nvmlDeviceGetUUID(handle) != uuid:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return handle
