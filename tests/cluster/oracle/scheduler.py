"""Asks the real scheduler whether it would place a pod."""

from dataclasses import replace

from tests.cluster.workloads import PODS
from tests.harness.cluster import ApiFailure
from tests.waiting import eventually


class Scheduler:
    def __init__(self, workloads):
        self._cluster, self._claims = workloads.cluster, workloads.claims_path
        self._made = 0

    def places(self, case):
        """It leaves nothing behind, so that the next pod meets the same cluster."""
        self._made += 1
        name = self.create(case, f"{case.name}-{self._made}")
        is_placed = self.verdict(name)
        self.remove(case, name)
        return is_placed

    def is_valid(self, case):
        """Older API servers lack some CEL functions, or find them too costly."""
        try:
            self._create_claims(case, "trial", "?dryRun=All")
        except ApiFailure as error:
            if "cel.expression" not in str(error):
                raise
            return False
        return True

    def create(self, case, name, labels=None):
        """The claims come first, and the scheduler sees claims in order: so it has seen every earlier one go."""
        self._create_claims(case, name)
        claims = [{"name": f"c{n}", "resourceClaimName": f"{name}-{n}"} for n in range(len(case.claims))]
        resources = {"requests": case.resources, "claims": [{"name": each["name"]} for each in claims]}
        container = {"name": "main", "image": "none", "resources": resources}
        spec = {"containers": [container], "resourceClaims": claims, "automountServiceAccountToken": False}
        self._cluster.request("POST", PODS, {"metadata": {"name": name, "labels": labels}, "spec": spec | case.spec})
        return name

    def verdict(self, name):
        """Whether it was placed."""
        judged = eventually(
            lambda: self._cluster.get(f"{PODS}/{name}")["status"].get("conditions"), f"a verdict on {name}", 150, 0.005
        )
        return judged[0]["status"] == "True"

    def remove(self, case, name):
        self._cluster.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
        for path in (f"{self._claims}/{name}-{number}" for number in range(len(case.claims))):
            self._cluster.request("PATCH", path, {"metadata": {"finalizers": None}})
            self._cluster.request("DELETE", path)

    def restore(self, case, pod, claims, labels):
        """Put a pod that was removed back where it was, with the devices that it had."""
        name, node = pod["metadata"]["name"], pod["spec"]["nodeName"]
        self.create(replace(case, spec=case.spec | {"nodeName": node}), name, labels)
        uid = self._cluster.get(f"{PODS}/{name}")["metadata"]["uid"]
        for claim in claims:
            status = claim["status"] | {"reservedFor": [{"resource": "pods", "name": name, "uid": uid}]}
            self._cluster.request("PATCH", f"{self._claims}/{claim['metadata']['name']}/status", {"status": status})

    def _create_claims(self, case, name, query=""):
        for number, devices in enumerate(case.claims):
            if self._cluster.minor == 32:
                devices = devices | {"requests": [{"name": r["name"]} | r["exactly"] for r in devices["requests"]]}
            body = {"metadata": {"name": f"{name}-{number}"}, "spec": {"devices": devices}}
            self._cluster.request("POST", self._claims + query, body)
