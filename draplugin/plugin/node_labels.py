"""Which of a Node's labels are ours. An annotation lists them, so that one patch changes both."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_OURS = "/gpu-labels"
# Node Feature Discovery lists here what it has written, for GPU Feature Discovery among others.
_NFDS = "nfd.node.kubernetes.io/feature-labels"


def label_patch(metadata: Mapping[str, Any], driver_name: str, wanted: Mapping[str, str]) -> dict[str, Any] | None:
    """Sets the wanted labels and removes our others. None if there is nothing to do."""
    labels, annotations, ours = metadata.get("labels") or {}, metadata.get("annotations") or {}, driver_name + _OURS
    theirs = {key for name, text in annotations.items() if name.endswith(_NFDS) for key in text.split(",")}
    theirs.update(*(_listed(text) for name, text in annotations.items() if name.endswith(_OURS) and name != ours))
    theirs &= labels.keys()
    listed = _listed(annotations.get(ours, "{}"))
    # One that somebody has changed since is no longer ours.
    written = {key for key, value in listed.items() if labels.get(key) == value} - theirs
    changes = {key: value for key, value in wanted.items() if labels.get(key) != value and key not in theirs}
    kept = {key: value for key, value in wanted.items() if key in written or key in changes}
    if not changes and kept == listed:
        return None
    return {
        "metadata": {
            "resourceVersion": metadata["resourceVersion"],
            "labels": dict.fromkeys(written - kept.keys()) | changes,
            "annotations": {ours: json.dumps(kept, separators=(",", ":")) if kept else None},
        }
    }


def _listed(text: str) -> dict[str, object]:
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(text))
    return {}
