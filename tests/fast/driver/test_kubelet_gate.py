"""Reading a kubelet's gate from a /proc that is laid out by hand. tests/cluster/test_versions.py has real kubelets."""

import os

import pytest

from draplugin.driver.publish.kubelet_gate import KubeletGate

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a kubelet is root's process")
ON, OFF = "featureGates: {DRAExtendedResource: true}", "featureGates:\n  DRAExtendedResource: false"


def start(processes, pid, name, *words, namespace="pid:[1]", files=None):
    (process := processes / str(pid) / "ns").mkdir(parents=True)
    (process / "pid").symlink_to(namespace)
    (process.parent / "cwd").symlink_to("/etc")
    (process.parent / "comm").write_text(f"{name}\n")
    (process.parent / "cmdline").write_text("\0".join([name, *words, ""]))
    for path, text in (files or {}).items():
        (file := process.parent / "root/etc" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


@pytest.mark.parametrize(
    ("minor", "words", "files", "expected"),
    [
        (33, ["--feature-gates=AllAlpha=true"], {}, False),
        (34, [], {}, False),
        (36, [], {}, True),
        (35, ["--feature-gates", "A=false, DRAExtendedResource=True"], {}, True),
        (35, ["--feature-gates=AllAlpha=true"], {}, True),
        (35, ["--config", "/etc/k.yaml"], {"k.yaml": ON}, True),
        (36, ["--config=k.yaml"], {"k.yaml": OFF}, False),
        (36, ["--config=k.yaml"], {"k.yaml": "featureGates:"}, True),
        (35, ["--config=k.yaml", "--config-dir=/etc/d"], {"k.yaml": OFF, "d/1.conf": ON, "d/2.bak": OFF}, True),
        (35, ["--feature-gates=DRAExtendedResource=false", "--config=k.yaml"], {"k.yaml": ON}, False),
    ],
)
def test_flags_override_drop_ins_which_override_the_file(tmp_path, minor, words, files, expected):
    start(tmp_path, 1, "systemd")
    start(tmp_path, 2, "kubelet", *words, files=files)
    assert KubeletGate(tmp_path).is_on((1, minor, 0), lambda: (1, 35, 0)) == expected


@pytest.mark.parametrize(("kubelet", "server", "expected"), [(35, 35, True), (35, 36, False), (36, 36, True)])
def test_with_no_kubelet_process_but_a_pods_the_versions_decide(tmp_path, kubelet, server, expected):
    start(tmp_path, 1, "systemd")
    start(tmp_path, 2, "kubelet", f"--feature-gates=DRAExtendedResource={not expected}", namespace="pid:[2]")
    assert KubeletGate(tmp_path).is_on((1, kubelet, 0), lambda: (1, server, 0)) == expected
