"""A stand-in for the kubelet: it registers plugins, keeps a list of their claims, and calls them."""

import json
import threading
from contextlib import suppress
from pathlib import Path

from draplugin.claims.model import Claim, PrepareResult
from draplugin.errors import NoAnswer, Problem
from draplugin.kubelet.client import Client
from draplugin.kubelet.protocol import CALL_SECONDS
from draplugin.loops import Loop
from draplugin.paths import NodePaths
from draplugin.timing import wait_until


class StandInKubelet:
    def __init__(self, paths: NodePaths) -> None:
        self._paths = paths
        paths.registry.mkdir(parents=True, exist_ok=True)
        # The endpoint of each registered entry, and every entry that there has been.
        self.endpoints: dict[Path, Path] = {}
        self.history: list[Path] = []
        self._claims: dict[str, Claim] = {}
        self._lock = threading.Lock()
        self._save()
        self._loop = Loop("registering plugins", self._look_for_plugins)
        self._loop.start()

    def close(self) -> None:
        self._loop.stop()

    def _look_for_plugins(self) -> float:
        entries = [entry for entry in self._paths.registry.iterdir() if not entry.name.startswith(".")]
        self.endpoints = {entry: endpoint for entry, endpoint in self.endpoints.items() if entry in entries}
        for entry in set(entries) - set(self.endpoints):
            with suppress(NoAnswer), Client(entry) as plugin:
                info = plugin.info()
                plugin.notify(None)
                if info.name == self._paths.driver_name:
                    self.history.append(entry)
                    self.endpoints |= {entry: Path(info.endpoint)}
        return 0.05

    def connect(self, version: str = "v1.DRAPlugin") -> Client:
        if not wait_until(lambda: self.endpoints, 30):
            raise Problem(f"DRA driver {self._paths.driver_name} is not registered")
        return Client(list(self.endpoints.values())[-1], version)

    def prepare(self, *claims: Claim, seconds: float = CALL_SECONDS) -> dict[str, PrepareResult]:
        for claim in claims:
            self.remember(claim)
        with self.connect() as plugin:
            return plugin.prepare(claims, seconds)

    def unprepare(self, *claims: Claim) -> dict[str, str]:
        with self.connect() as plugin:
            errors = plugin.unprepare(claims)
        for claim in claims:
            self.forget(claim)
        return errors

    def remember(self, claim: Claim) -> None:
        with self._lock:
            self._claims[claim.uid] = claim
            self._save()

    def forget(self, claim: Claim) -> None:
        with self._lock:
            self._claims.pop(claim.uid, None)
            self._save()

    def _save(self) -> None:
        state = {self._paths.driver_name: {"Devices": None}}
        claims = [
            {
                "ClaimUID": claim.uid,
                "ClaimName": claim.name,
                "Namespace": claim.namespace,
                "DriverState": state,
            }
            for claim in self._claims.values()
        ]
        data = {
            "kind": "DRACheckpoint",
            "apiVersion": "checkpoint.dra.kubelet.k8s.io/v1",
            "ClaimInfoStateList": claims,
        }
        scratch = self._paths.kubelet_checkpoint.with_suffix(".new")
        scratch.write_text(json.dumps({"Data": json.dumps(data)}))
        scratch.replace(self._paths.kubelet_checkpoint)
