"""Chooses the credentials and the default namespace as kubectl does, so that both come from one source.

The files are --kubeconfig, or else those in $KUBECONFIG, or else ~/.kube/config. In a pod, if these choose no context,
the source is the pod's ServiceAccount.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from draplugin.errors import Problem
from draplugin.paths import SERVICE_ACCOUNT, in_cluster_server

_OF_THIS_POD = SERVICE_ACCOUNT / "namespace"


@dataclass(frozen=True)
class Kubeconfig:
    # What is in each file that is not empty. Of two files that set something, the first one wins.
    files: dict[Path, Any]
    # Empty if neither --context nor a file chooses one.
    context: str

    def named(self, kind: str) -> dict[str, tuple[Path, Any]]:
        """The contexts, clusters or users by name, each with the file that its relative paths start from."""
        files = reversed(self.files.items())
        return {str(each["name"]): (path, each) for path, body in files for each in body.get(kind) or []}

    @property
    def namespaces(self) -> dict[str, str]:
        """By context."""
        contexts = {name: each.get("context") or {} for name, (_, each) in self.named("contexts").items()}
        return {name: str(context.get("namespace") or "default") for name, context in contexts.items()}


def is_cluster_named(kubeconfig: Path | None, context: str | None) -> bool:
    return bool(kubeconfig or context or os.environ.get("KUBECONFIG"))


def uses_service_account(kubeconfig: Path | None, context: str | None) -> bool:
    return bool(in_cluster_server() and not kubeconfig and not read_kubeconfig(None, context).context)


def read_kubeconfig(kubeconfig: Path | None, context: str | None) -> Kubeconfig:
    if kubeconfig and not os.path.exists(kubeconfig):
        raise Problem(f"cannot use {kubeconfig} (there is no such file): check --kubeconfig")
    files = {path: body for path in _paths(kubeconfig) if os.path.exists(path) and (body := _read(path))}
    chosen = (context, *(body.get("current-context") for body in files.values()))
    return Kubeconfig(files, str(next(filter(None, chosen), "")))


def load_credentials(settings: Any, kubeconfig: Path | None, context: str | None) -> None:
    """Into a `kubernetes.client.Configuration`."""
    from kubernetes.config import kube_config, load_incluster_config

    source = _source(kubeconfig, context)
    try:
        if source is None:
            load_incluster_config(settings)
            return
        # The library's own merge fails on an empty file, and lets the last file choose the context.
        merged = {
            kind: [kube_config.ConfigNode(name, entry, str(path)) for name, (path, entry) in source.named(kind).items()]
            for kind in ("contexts", "clusters", "users")
        }
        kube_config.KubeConfigLoader(merged, source.context, config_base_path=None).load_and_set(settings)
    except Exception as error:  # The loader raises whatever its parsers do.
        where = _named(kubeconfig) if source else "this pod's ServiceAccount"
        raise Problem(f"cannot use {where} ({error}): check --kubeconfig") from error


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    if source := _source(kubeconfig, context):
        return source.namespaces[source.context]
    try:
        return os.environ.get("POD_NAMESPACE") or _OF_THIS_POD.read_text().strip()
    except OSError as error:
        raise Problem(f"cannot tell the default namespace ({error}): give -n") from error


def _source(kubeconfig: Path | None, context: str | None) -> Kubeconfig | None:
    """None for this pod's ServiceAccount."""
    if uses_service_account(kubeconfig, context):
        return None
    found = read_kubeconfig(kubeconfig, context)
    if not found.files:
        raise Problem(f"cannot use {_named(kubeconfig)} (it is missing or empty): check --kubeconfig")
    if found.context not in found.namespaces:
        lack = f"context {found.context!r}" if found.context else "current-context"
        known = ", ".join(sorted(found.namespaces)) or "none"
        raise Problem(f"cannot use {_named(kubeconfig)} (it has no {lack}): give --context; its contexts are {known}")
    return found


def _paths(kubeconfig: Path | None) -> list[Path]:
    listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return [kubeconfig] if kubeconfig else [Path(os.path.expanduser(each)) for each in listed if each]


def _named(kubeconfig: Path | None) -> str:
    return os.pathsep.join(map(str, _paths(kubeconfig))) or "$KUBECONFIG"


def _read(path: Path) -> Any:
    try:
        body = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        # A parser's own message would quote the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "strerror", None) or "it is not YAML" + (f", at line {mark.line + 1}" if mark else "")
        raise Problem(f"cannot use {path} ({cause}): check --kubeconfig") from error
    contexts = (body.get("contexts") or []) if isinstance(body, dict) else None
    if not (isinstance(contexts, list) and all(map(_is_context, contexts))):
        raise Problem(f"cannot use {path} (it is not a kubeconfig): check --kubeconfig")
    return body


def _is_context(entry: object) -> bool:
    return isinstance(entry, dict) and "name" in entry and isinstance(entry.get("context") or {}, dict)
