"""The namespace that kubectl would use when none is given."""

import os
from pathlib import Path

from draplugin.errors import Problem

_OF_THIS_POD = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    """From the same source as `Api` takes its credentials."""
    from kubernetes.config import kube_config

    try:
        if kubeconfig is None and context is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            return _OF_THIS_POD.read_text().strip()
        merged = kube_config.KubeConfigMerger(str(kubeconfig or kube_config.KUBE_CONFIG_DEFAULT_LOCATION))
        chosen = kube_config.KubeConfigLoader(merged.config, active_context=context).current_context
        return str(chosen["context"].get("namespace") or "default")
    except Exception as error:  # The loader raises whatever its parsers do.
        raise Problem(f"cannot tell the default namespace ({error}): give -n") from error
