"""Opaque config in a claim or class. None can be honoured, and one that asks for something is never ignored."""

from collections.abc import Iterable

from draplugin.errors import Problem

_PLAIN = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}


def check_configs(configs: Iterable[object]) -> None:
    for config in configs:
        fields = config if isinstance(config, dict) else {"parameters": config}
        for name, value in fields.items():
            if value is not None and value != _PLAIN.get(name):
                raise Problem(
                    f"the config field {name!r} with value {value!r} is not supported: only whole GPUs are "
                    "handed out, so remove that config from the claim or its DeviceClass"
                )
