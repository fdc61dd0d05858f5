"""Writes the configuration of a test cluster's daemons."""

import json
import secrets

from tests.harness import images, tools

# This and the addresses below exist only inside the cluster's network namespaces.
API_ADDRESS = "10.96.0.1"
_MOST_NODES = 8
_ON_EVERY_NODE = ("containerd", "kubelet")
# The handler of a RuntimeClass that runs pods with runc 1.1.
OLD_RUNC = "old-runc"

# The optional gates, each with the minor version that brought it and the one that turned it on.
_GATES = {
    "DRAAdminAccess": (32, 34),
    "DRAResourceClaimDeviceStatus": (32, 33),
    "DRAPrioritizedList": (33, 34),
    "DRADeviceTaints": (33, 36),
    "DRAPartitionableDevices": (33, 36),
    "DRAConsumableCapacity": (34, 36),
    "DRAExtendedResource": (34, 36),
    "ResourceHealthStatus": (34, 36),
}
ALL_GATES_BY_DEFAULT = 36
# From 1.36 a component refuses to start with these on and the gates that they depend on off.
_DEPENDENT_GATES = ("ResourceHealthStatusMessage",)

KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "evictionHard": {"memory.available": "100Mi"},
    "failCgroupV1": False,
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
}


def node_name(number):
    return f"node{number}"


def address(number):
    return f"10.77.0.{number}"


def pod_subnet(number):
    return f"10.78.{4 * (number - 1)}.0/22"


def gate_flags(minor, gates):
    """`gates` is True for all of them, False for those of a stock 1.34, and None for this version's own."""
    changes = {"DynamicResourceAllocation": True} if minor < 34 else {}
    for gate, (since, by_default) in _GATES.items():
        if since <= minor < by_default and (gates or gate == "DRAPrioritizedList"):
            changes[gate] = True
        elif gates is False and 34 < by_default <= minor:
            changes |= dict.fromkeys((gate, *_DEPENDENT_GATES), False)
    return [f"--feature-gates={gate}={str(is_on).lower()}" for gate, is_on in changes.items()]


def write(node):
    home, number = node.home, node.number
    (home / "var").mkdir()
    (home / "var/run").symlink_to("/run")
    if number == 1:
        _credentials(home)
    _runtime(home, number)
    # Without systemd, and with no cgroups of the kubelet's beside those that the node was given.
    _json(home / "kubelet.json", **KUBELET, cgroupDriver="cgroupfs", cgroupsPerQOS=False, enforceNodeAllocatable=[])
    ours = [f"system:serviceaccount:draplugin:draplugin-{part}" for part in ("driver", "shim")]
    rule = {"level": "Metadata", "users": ours, "omitStages": ["ResponseStarted", "ResponseComplete"]}
    # So that the benchmark's baseline pays for the audit too.
    claims = {"group": "resource.k8s.io", "resources": ["resourceclaims"]}
    baseline = rule | {"users": ["admin"], "verbs": ["get"], "resources": [claims]}
    _json(home / "audit.json", apiVersion="audit.k8s.io/v1", kind="Policy", rules=[rule, baseline])
    write_daemons(node)


def write_daemons(node):
    """A daemon takes it up when it is next started."""
    daemons = _daemons(node)
    names = daemons if node.number == 1 else _ON_EVERY_NODE
    _json(node.home / "daemons.new", **{name: daemons[name] for name in names})
    (node.home / "daemons.new").replace(node.home / "daemons.json")


def _json(path, **body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(body))


def _credentials(home):
    # Like those of MicroK8s and older EKS clusters, this CA has no key usage, which strict clients refuse.
    for name, extras in [("ca", []), ("tls", ["-CA", "ca.crt", "-CAkey", "ca.key"])]:
        request = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -keyout {name}.key -out {name}.crt"
        address = ["-addext", f"subjectAltName=IP:{API_ADDRESS}"]
        tools.run(tools.runtime() / "bin/openssl", *request.split(), *address, *extras, cwd=home)
    lines = []
    for file, user, group in [
        ("admin", "admin", "system:masters"),
        *((name, f"system:node:{name}", "system:nodes") for name in map(node_name, range(1, _MOST_NODES + 1))),
    ]:
        token = secrets.token_hex(16)
        lines.append(f"{token},{user},{file},{group}\n")
        cluster = {"server": f"https://{API_ADDRESS}", "certificate-authority": str(home / "ca.crt")}
        _json(
            home / f"{file}.conf",
            apiVersion="v1",
            kind="Config",
            clusters=[{"name": "test", "cluster": cluster}],
            users=[{"name": "test", "user": {"token": token}}],
            contexts=[{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            **{"current-context": "test"},
        )
    (home / "tokens.csv").write_text("".join(lines))


def pod_network(number):
    addresses = {"type": "host-local", "subnet": pod_subnet(number), "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": addresses}
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}


def _runtime(home, number):
    _json(home / "cni/pods.conflist", **pod_network(number))
    (home / "containerd.toml").write_text(f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.BUSYBOX}"
enable_cdi = true
cdi_spec_dirs = ["/var/run/cdi"]
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni.bin_dir = {json.dumps(str(tools.runtime() / "lib/cni"))}
cni.conf_dir = {json.dumps(str(home / "cni"))}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc.runtime_type = "io.containerd.runc.v2"
{OLD_RUNC}.runtime_type = "io.containerd.runc.v2"
{OLD_RUNC}.options.BinaryName = {json.dumps(str(tools.old_runc()))}
""")


def _daemons(node):
    number, cluster = node.number, node.cluster
    features = gate_flags(cluster.minor, cluster.gates)
    # Each of these gives up if the API server is not there yet; waiting for it is cheaper than restarting.
    after_api = [
        "sh",
        "-c",
        'until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.5; done; exec "$@"',
        "-",
    ]
    controller = [*features, "--kubeconfig=admin.conf", "--leader-elect=false", "--secure-port=0"]
    return {
        "etcd": ["etcd", "--data-dir=etcd", "--unsafe-no-fsync", "--log-level=warn"],
        "containerd": ["containerd", "--config=containerd.toml"],
        "apiserver": [
            "kube-apiserver",
            *features,
            "--runtime-config=api/all=true",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={address(1)}",
            "--secure-port=443",
            f"--service-cluster-ip-range={API_ADDRESS}/24",
            "--allow-privileged",
            "--audit-policy-file=audit.json",
            "--audit-log-path=audit.jsonl",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://test",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
        ],
        "scheduler": [*after_api, "kube-scheduler", *controller],
        "controllers": [
            *after_api,
            "kube-controller-manager",
            *controller,
            # It only annotates admission policies, and takes a second of processor time for each install.
            "--controllers=*,-validatingadmissionpolicy-status-controller",
            "--root-ca-file=ca.crt",
            "--use-service-account-credentials",
            "--service-account-private-key-file=tls.key",
            "--flex-volume-plugin-dir=/var/lib/volume-plugins",
        ],
        "kubelet": [
            *after_api,
            str(node.kubelet.directory / "kubelet"),
            *gate_flags(node.kubelet.minor, node.kubelet_gates),
            "--config=kubelet.json",
            f"--kubeconfig={cluster.home}/{node_name(number)}.conf",
            f"--root-dir={node.kubelet_dir}",
            f"--node-ip={address(number)}",
            "-v=2",
        ],
        # Lets a test outside the network namespace reach the API without starting kubectl each time.
        "proxy": [*after_api, "kubectl", "proxy", "--unix-socket=/run/api.sock"],
    }
