"""Where things are on a node.

The kubelet is told some of these paths, so a pod must mount them where the host has them.
"""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from draplugin.errors import Problem

DEFAULT_KUBELET_DIR = "/var/lib/kubelet"
DEFAULT_CDI_DIR = "/var/run/cdi"
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_SOCKET_PATH = 107
_ROOM_FOR_A_CLAIM = 64 << 10
_LONGEST_SOCKET_NAME = "driver-00000000.sock"


@dataclass(frozen=True)
class NodePaths:
    kubelet_dir: Path
    cdi_dir: Path
    driver_name: str
    # The kubelet has it in DEFAULT_KUBELET_DIR, whatever its --root-dir is.
    device_plugins_dir: Path | None = None

    @cached_property
    def device_plugins(self) -> Path:
        return self.device_plugins_dir or self.kubelet_dir / "device-plugins"

    @property
    def registry(self) -> Path:
        return self.kubelet_dir / "plugins_registry"

    @property
    def kubelet_checkpoint(self) -> Path:
        return self.kubelet_dir / "dra_manager_state"

    @property
    def state(self) -> Path:
        return self.kubelet_dir / "plugins" / self.driver_name / "draplugin"

    @property
    def claims(self) -> Path:
        return self.state / "claims"

    @property
    def run(self) -> Path:
        return self.state / "run"

    @property
    def fake_hardware(self) -> Path:
        # Its files end up in containers, so it lies outside what the shim may write.
        return self.state.with_name("draplugin-fake")

    @property
    def changes(self) -> Path:
        # It says what the driver may destroy, so it too lies outside what the shim may write.
        return self.state.with_name("draplugin-changes")

    @property
    def resets(self) -> Path:
        # It says which GPUs the driver is to go on resetting, so it too lies outside what the shim may write.
        return self.state.with_name("draplugin-resets")

    @property
    def mps(self) -> Path:
        # It says what the MPS pod runs as root, so it too lies outside what the shim may write.
        return self.state.with_name("draplugin-mps")

    @property
    def history(self) -> Path:
        return self.state / "history"

    @property
    def hooks(self) -> Path:
        # The runtime runs these as root, so they too lie outside what the shim may write.
        return self.state.with_name("draplugin-hooks")

    def check_kubelet_dir(self) -> None:
        if not self.registry.is_dir():
            raise Problem(
                f"{self.registry} is not a directory, so {self.kubelet_dir} is not the kubelet's: set "
                "--kubelet-dir (chart value kubeletDir) to the kubelet's --root-dir, such as "
                f"{DEFAULT_KUBELET_DIR}, /var/lib/k0s/kubelet or /var/snap/microk8s/common/var/lib/kubelet"
            )

    def check(self) -> None:
        """Refuse paths that can never work, before anything is created."""
        self.check_kubelet_dir()
        socket = self.run / _LONGEST_SOCKET_NAME
        if (length := len(os.fsencode(socket))) > MAX_SOCKET_PATH:
            raise Problem(
                f"the socket path {socket} has {length} bytes, and the limit is {MAX_SOCKET_PATH}: "
                "use a shorter --driver-name, or give --kubelet-dir a shorter link to the same directory"
            )

    def create(self) -> None:
        self.check()
        _make(self.cdi_dir, "--cdi-dir", 0o755)
        _make(self.claims, "--kubelet-dir", 0o700)
        _make(self.run, "--kubelet-dir", 0o700)
        # Only these two are vital: unprepares are answered even if the others cannot be written.
        for directory in (self.run, self.registry):
            try:
                tempfile.TemporaryFile(dir=directory, prefix=".").close()
            except OSError as error:
                raise unwritable(directory, error, "--kubelet-dir") from error

    def why_unwritable(self) -> str | None:
        """None if there is room for the files of a prepare."""
        for directory, flag in ((self.claims, "--kubelet-dir"), (self.cdi_dir, "--cdi-dir")):
            try:
                # One that has gone is made anew, by a prepare or by a restart.
                with suppress(FileNotFoundError), tempfile.TemporaryFile(dir=directory, prefix=".") as file:
                    file.write(bytes(_ROOM_FOR_A_CLAIM))
            except OSError as error:
                return str(unwritable(directory, error, flag))
        return None


def in_cluster_server() -> str | None:
    """The API server's URL, as the kubelet tells it to every pod. None outside one."""
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        return None
    return f"https://{f'[{host}]' if ':' in host else host}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}"


def _make(directory: Path, flag: str, mode: int) -> None:
    try:
        directory.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(directory, error, flag) from error


def unwritable(directory: Path, error: OSError, flag: str) -> Problem:
    return Problem(
        f"cannot write to {directory} ({error.strerror}): "
        f"check {flag}, and that this is a directory, mounted writable, with free space"
    )
