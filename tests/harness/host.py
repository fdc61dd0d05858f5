"""Says whether this machine can host a test cluster: `python -m tests.harness.host`."""

import os
import shutil
import subprocess
import sys


def why_not():
    if sys.platform != "linux":
        return "they need Linux"
    if os.geteuid() != 0:
        return "they need root"
    if not (shutil.which("apt-get") or all(map(shutil.which, ("ip", "mmdebstrap", "buildah", "gcc")))):
        return "they need apt-get, or else iproute2, mmdebstrap, buildah and gcc"
    probe = "unshare --mount --net --pid --uts --cgroup --fork mount -t tmpfs tmpfs /run"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        return "this machine does not allow new mount, network, PID and cgroup namespaces"
    return None


if __name__ == "__main__":
    reason = why_not()
    sys.exit(reason and f"Skipping the tests on a real cluster: {reason}.")
