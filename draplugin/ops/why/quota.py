"""A ResourceQuota's refusal. The API server gives it only in words, to whoever has tried to create the object."""

import re

from draplugin.ops.why.answers import Cause, Code

_REFUSAL = re.compile(
    r"exceeded quota: (?P<name>[a-z0-9.-]+), requested: (?P<requested>\S+), used: \S+, limited: [^\s\"]+"
)
# Claims, the devices of a class, and extended resources.
_OF_DEVICES = re.compile(r"resourceclaims|\.deviceclass\.|requests\.[^,=]+/")


def quota_refusal(message: str, namespace: str, what: str) -> Cause | None:
    if not ((found := _REFUSAL.search(message)) and _OF_DEVICES.search(found["requested"])):
        return None
    detail = f"{what}: {found[0]}. Wait for others in namespace {namespace} to end, or have the quota raised:"
    return Cause(Code.QUOTA_EXCEEDED, detail, f"kubectl describe -n {namespace} resourcequota/{found['name']}")
