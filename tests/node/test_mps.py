"""MPS with NVIDIA's real nvidia-cuda-mps-control, whose settings are read back. No MPS server runs without a GPU."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from draplugin.mps.control import ControlDaemon, remove_shm
from draplugin.mps.daemon_dir import daemon_dirs
from tests.fast.driver.configs import mps
from tests.fast.helpers import QUICK, exits, free_port, frozen, mode_becomes, probe, says
from tests.harness import host, nvidia
from tests.waiting import eventually

pytestmark = pytest.mark.skipif(host.why_not() is not None, reason="it needs root")
EXCLUSIVE_PROCESS = 3
CUDA_ERROR_NO_DEVICE, CUDA_ERROR_MPS_CONNECTION_FAILED = 100, 805
LIMITS = {"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "10Gi"}


@pytest.fixture(autouse=True)
def _no_daemon_outlives_the_test(node):
    yield
    for process in node.processes:
        process.kill()
    for home in daemon_dirs(node.paths.mps):
        ControlDaemon(home, node.home, 0).stop()
    for shm in node.home.glob("shm/*"):
        remove_shm(shm)


def real_control():
    return nvidia.driver_root() / "usr/bin/nvidia-cuda-mps-control"


def driver(node, *flags, is_real=True, **options):
    process = node.driver("--mps=true", f"--mps-shm-dir={node.home}/shm", *QUICK, *flags, **{"gpus": 2} | options)
    if is_real:
        shutil.copy(real_control(), copy := node.hardware.root / "real")
        copy.replace(node.hardware.root / "usr/bin/nvidia-cuda-mps-control")
    return process


def supervisor(node, pod="first", *flags):
    return node.start("mps", f"--mps-shm-dir={node.home}/shm", f"--pod-name={pod}", *flags)


def allocated(node, name, config, *devices, **result):
    claim = node.allocate(name, *devices)
    configs = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": config}}] if config else []
    node.edit_claim(claim, lambda it: (it["results"][0].update(result), it.update(config=configs)))
    node.add_pod(claim)
    return claim


def running(node, *arguments, **result):
    claim = allocated(node, *arguments, **result)
    assert node.prepare(claim).error == ""
    return claim


def mounts(node, claim):
    edits = node.spec(claim)["devices"][0]["containerEdits"]
    return {mount["containerPath"]: Path(mount["hostPath"]) for mount in edits["mounts"]}


def ask(node, claim, command):
    """As a container of the claim would."""
    options = {"cwd": mounts(node, claim)["/dev/nvidia-mps"], "env": {"CUDA_MPS_PIPE_DIRECTORY": "."}, "text": True}
    output = mounts(node, claim)["/dev/nvidia-mps"].with_name("output.log")

    def attempt():
        answer = subprocess.run([real_control()], input=f"{command}\n", capture_output=True, **options).stdout.strip()
        return answer if command.startswith("get_") else f"Cmd:{command}" in output.read_text()

    # The daemon drops a command when another client, such as the supervisor, connects.
    return eventually(attempt, command)


def limits(node, claim, devices=1):
    memory = (ask(node, claim, f"get_default_device_pinned_mem_limit {index}") for index in range(devices))
    return [ask(node, claim, "get_default_active_thread_percentage"), *memory]


def pid_of(node, claim):
    return int((node.paths.mps / f"{claim.uid}.0/pid").read_text())


def visible(node, claim):
    variables = Path(f"/proc/{pid_of(node, claim)}/environ").read_text().split("\0")
    return next(each for each in variables if each.startswith("CUDA_VISIBLE_DEVICES=")).partition("=")[2].split(",")


def is_alive(pid):
    return Path(f"/proc/{pid}/exe").exists()


def nothing_is_left(node):
    eventually(
        lambda: not (daemon_dirs(node.paths.mps) or os.listdir(node.home / "shm") or node.hardware.compute_modes()),
        "the daemons, their files and the compute modes to go",
    )
    assert str(node.home) not in Path("/proc/self/mountinfo").read_text()


def reasons(node):
    return [event["reason"] for event in node.api.items("events") if event["involvedObject"]["kind"] == "Pod"]


def test_a_claims_limits_are_in_force_and_its_gpus_are_free_only_once_its_daemon_has_stopped(node):
    driver(node, gpus=3)
    mps_pod = supervisor(node)
    first, second, admins = (gpu.uuid for gpu in node.hardware.read().gpus)
    node.hardware.set_compute_mode(admins, EXCLUSIVE_PROCESS)
    claim = running(node, "job", mps(**LIMITS, defaultPerDevicePinnedMemoryLimit={"1": "1536Mi"}), "gpu-0", "gpu-1")
    assert limits(node, claim, devices=2) == ["50.0", "10G", "1G"]
    assert visible(node, claim) == sorted([first, second])
    assert node.hardware.compute_modes() == dict.fromkeys([first, second, admins], EXCLUSIVE_PROCESS)
    its_dev = Path(f"/proc/{pid_of(node, claim)}/root/dev")
    assert sorted(each.name for each in its_dev.glob("nvidia[0-9]")) == ["nvidia0", "nvidia1"]
    assert (its_dev / "shm").samefile(mounts(node, claim)["/dev/shm"])

    ask(node, claim, "set_default_device_pinned_mem_limit 0 80G")
    eventually(lambda: limits(node, claim) == ["50.0", "10G"], "the limit to be set again")

    # This one reads back as 1G too.
    ask(node, claim, "set_default_device_pinned_mem_limit 1 2047M")
    output = node.paths.mps / f"{claim.uid}.0/output.log"
    eventually(lambda: "limit 1 1536M" in output.read_text().partition("2047M")[2], "a small raise to be undone")

    node.unprepare(running(node, "other", mps(), "gpu-2"))
    pid, successor = pid_of(node, claim), node.allocate("plain", "gpu-0")
    eventually(lambda: len(daemon_dirs(node.paths.mps)) == 1, "the other daemon to go")
    with frozen(mps_pod):
        node.unprepare(claim)
        assert "its MPS control daemon has not stopped" in node.prepare(successor, seconds=2).error
    assert node.prepare(successor).error == ""
    assert (is_alive(pid), first in node.hardware.compute_modes()) == (False, False)
    eventually(lambda: node.hardware.compute_modes() == {admins: EXCLUSIVE_PROCESS}, "only the admin's mode to be left")


def test_a_mig_instance_gets_a_daemon_and_is_destroyed_after_it(node):
    driver(node, "--dynamic-mig=true", gpus=1, devices=27)
    supervisor(node)
    claim = running(node, "job", mps("MigDeviceConfig", defaultPinnedDeviceMemoryLimit="2Gi"), "gpu-0-mig-1g10gb-19-0")
    assert (limits(node, claim), [uuid[:4] for uuid in visible(node, claim)]) == (["100.0", "2G"], ["MIG-"])
    assert len(os.listdir(f"/proc/{pid_of(node, claim)}/root/dev/nvidia-caps")) == 2
    assert node.hardware.compute_modes() == {}
    node.unprepare(claim)
    nothing_is_left(node)
    eventually(lambda: not node.hardware.read().gpus[0].mig_mode, "the instance to go")


def test_a_share_of_memory_is_its_limit_and_its_own_config_can_only_lower_that(node):
    driver(node, "--consumable-shares=memory", "--mps-enforce-shares=true")
    supervisor(node)
    configs = {"plain": None, "greedy": mps(defaultPinnedDeviceMemoryLimit="70Gi"), "modest": mps(**LIMITS)}
    claims = [
        running(node, name, config, "gpu-0", shareID=name, consumedCapacity={"memory": "20Gi"})
        for name, config in configs.items()
    ]
    assert [limits(node, claim) for claim in claims] == [["100.0", "20G"], ["100.0", "20G"], ["50.0", "10G"]]
    assert node.hardware.compute_modes() == {}


def test_a_dead_daemon_is_shown_and_started_again_in_the_directories_that_containers_have(node):
    driver(node)
    mps_pod = supervisor(node)
    claim = running(node, "job", mps(**LIMITS), "gpu-0")
    opened = [os.open(mounts(node, claim)[path], os.O_RDONLY) for path in ("/dev/nvidia-mps", "/dev/shm")]

    def condition():
        entries = node.api.items("resourceclaims")[0]["status"].get("devices") or [{"conditions": [{}]}]
        return entries[0]["conditions"][0].get("reason")

    mps_pod.kill()
    os.kill(pid_of(node, claim), signal.SIGKILL)
    assert mode_becomes(node, "Partial").why.startswith("claim default/job: the MPS control daemon is not running")
    eventually(lambda: condition() == "MPSDaemonDown" and reasons(node) == ["MPSDaemonDown"], "the condition and Event")
    (note,) = (
        json.loads(each["metadata"]["annotations"]["draplugin/node"]) for each in node.api.items("resourceslices")
    )
    assert len(note["mpsTroubles"]) == 1

    supervisor(node)
    mode_becomes(node, "Normal")
    assert limits(node, claim) == ["50.0", "10G"]
    assert [os.fstat(descriptor).st_nlink > 0 for descriptor in opened] == [True, True]
    eventually(lambda: condition() == "Healthy" and "MPSDaemonRestarted" in reasons(node), "the recovery to be shown")


def test_a_daemon_outlives_crashes_a_rollout_and_the_driver_and_then_leaves_nothing(node):
    the_driver, old = driver(node), supervisor(node, "old")
    node.shim()
    claim = running(node, "job", mps(**LIMITS), "gpu-0")
    pid = pid_of(node, claim)
    old.kill()
    old, new = supervisor(node, "old", "--drain"), supervisor(node, "new")
    says(old, "staying until these claims have ended: default/job")
    later = running(node, "later", mps(), "gpu-1")
    new.popen.terminate()
    says(new, "staying until these claims have ended: default/later")
    the_driver.kill()
    assert (pid_of(node, claim), limits(node, claim)) == (pid, ["50.0", "10G"])

    node.unprepare(claim)
    assert (exits(old), is_alive(pid), len(node.hardware.compute_modes())) == (0, False, 1)
    assert limits(node, later, devices=0) == ["100.0"]
    node.unprepare(later)
    assert exits(new) == 0
    nothing_is_left(node)


def test_a_prepare_that_gets_no_daemon_says_why_and_leaves_nothing(node):
    driver(node)
    absent = allocated(node, "absent", mps(), "gpu-0")
    assert "see whether the node's MPS pod is running" in node.prepare(absent, seconds=8).error
    supervisor(node)
    # NVIDIA's driver 550 has no such mode.
    too_new = allocated(node, "too-new", mps(multiUser=True), "gpu-1")
    assert "may be too old for multiUser" in node.prepare(too_new, seconds=12).error
    nothing_is_left(node)


def test_fake_gpus_have_a_stand_in_for_the_daemon(node):
    driver(node, is_real=False)
    supervisor(node)
    claim = running(node, "job", mps(**LIMITS), "gpu-0")
    assert (mounts(node, claim)["/dev/nvidia-mps"] / "memory.0").read_text() == "10240M\n"
    node.unprepare(claim)
    nothing_is_left(node)


def test_with_nvidias_real_files_a_server_gets_as_far_as_no_device(node):
    def large(directory, names):
        return [name for name in names if os.lstat(f"{directory}/{name}").st_size > 32 << 20]

    # A server runs as its client's user, who cannot enter the cache. It needs none of the large files.
    root = shutil.copytree(nvidia.driver_root(), node.home / "root", symlinks=True, ignore=large)
    node.home.chmod(0o755)
    node.start("serve", f"--driver-root={root}", "--cdi-hook=none", "--mps=true", f"--mps-shm-dir={node.home}/shm")
    eventually(node.offered, "the GPUs")
    supervisor(node)
    claim = running(node, "job", mps(**LIMITS), "gpu-1")
    ask(node, claim, "start_server -uid 1000")
    output = node.paths.mps / f"{claim.uid}.0/output.log"
    eventually(lambda: "exited with status" in output.read_text(), "the server to end")
    assert "Failed to start : no CUDA-capable device is detected" in output.read_text()


def test_with_the_driver_away_an_unprepared_claims_daemon_and_compute_mode_still_go(node):
    the_driver = driver(node)
    supervisor(node)
    node.shim()
    claim = running(node, "job", mps(), "gpu-0")
    the_driver.popen.terminate()
    exits(the_driver)
    node.unprepare(claim)
    nothing_is_left(node)


def test_a_hung_daemon_a_lost_socket_and_a_damaged_request_each_concern_only_their_claim(node):
    the_driver = driver(node, gpus=3)
    mps_pod = supervisor(node)
    hung, damaged = running(node, "hung", mps(), "gpu-0"), running(node, "damaged", mps(**LIMITS), "gpu-1")
    os.kill(pid := pid_of(node, hung), signal.SIGSTOP)
    the_driver.kill()
    (node.paths.mps / f"{damaged.uid}.0/request.json").write_text("")
    (socket := mounts(node, damaged)["/dev/nvidia-mps"] / "control").unlink()
    driver(node, gpus=3)
    running(node, "new", mps(), "gpu-2")
    eventually(lambda: socket.exists() and limits(node, damaged) == ["50.0", "10G"], "a new daemon")
    says(mps_pod, "it did not answer")
    assert pid_of(node, hung) == pid
    node.unprepare(hung)
    eventually(lambda: not is_alive(pid), "the hung daemon to be killed")


def test_while_its_daemon_is_down_cuda_refuses_to_start_and_its_shm_has_a_bound(node):
    def start_cuda():
        """With no GPU here, NVIDIA's libcuda finds no device once it has decided to do without MPS."""
        (libcuda,) = nvidia.driver_root().glob("usr/lib/**/libcuda.so.*.*")
        program = f"import ctypes; print(ctypes.CDLL('{libcuda}').cuInit(0))"
        options = {"cwd": mounts(node, claim)["/dev/nvidia-mps"], "env": {"CUDA_MPS_PIPE_DIRECTORY": "."}}
        return int(subprocess.check_output([sys.executable, "-c", program], **options))

    the_driver = driver(node, f"--metrics-port={(port := free_port())}")
    mps_pod = supervisor(node, "first", "--mps-shm-size=2Mi")
    claim = running(node, "job", mps(**LIMITS), "gpu-0")
    with pytest.raises(OSError, match="No space"):
        (mounts(node, claim)["/dev/shm"] / "large").write_bytes(bytes(3 << 20))

    with frozen(the_driver):
        mps_pod.kill()
        os.kill(pid_of(node, claim), signal.SIGKILL)
        eventually(lambda: start_cuda() == CUDA_ERROR_NO_DEVICE, "CUDA to go round MPS, with nobody to stop it")
    mode_becomes(node, "Partial")
    assert start_cuda() == CUDA_ERROR_MPS_CONNECTION_FAILED
    assert 'draplugin_mps_claims{daemon="down"} 1.0' in probe(port, "/metrics")[1]
    supervisor(node)
    assert limits(node, claim) == ["50.0", "10G"]
    node.unprepare(claim)
    nothing_is_left(node)
