image:
  repository: draplugin
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The default lets manifests for NVIDIA's DRA driver work unchanged.
driverName: gpu.nvidia.com

# The kubelet's --root-dir.
# k0s: /var/lib/k0s/kubelet. MicroK8s: /var/snap/microk8s/common/var/lib/kubelet.
kubeletDir: /var/lib/kubelet
# Where the container runtime looks for CDI specs.
cdiDir: /var/run/cdi
# Where on the host the NVIDIA driver is. GPU Operator: /run/nvidia/driver. GKE: /home/kubernetes/bin/nvidia.
nvidiaDriverRoot: /
# NVIDIA's nvidia-cdi-hook: auto (use it if the node has it), none, or its path on the host.
cdiHook: auto

# More than 0 replaces NVML by made-up GPUs, on every node that nodeSelector and affinity allow.
fakeGpus:
  count: 0
  # t4, l4, a100-40, a100-80, h100, h200 or b200
  model: h100

# A DeviceClass named after the driver, for its whole GPUs.
deviceClass:
  create: true

# Confines each node's token to that node's ResourceSlices.
admissionPolicy:
  create: true

# Empty means the newest that the server has. Set it (v1, v1beta2 or v1beta1) for `helm template` before 1.34.
resourceApiVersion: ""

# For the driver and the shim alike. With no affinity and no nodeSelector, they run on nodes that carry a
# usual NVIDIA GPU label; with fake GPUs, on every node.
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
# GKE refuses system-* priorities outside kube-system without a quota for them.
priorityQuota:
  create: true
# The share of nodes that run an old and a new pod side by side during a rollout.
maxSurge: 25%
# How long a pod may stay to release the node's claims when it is removed with nobody to follow it: a year.
drainSeconds: 31536000

driver:
  resources:
    requests:
      cpu: 20m
      memory: 128Mi

# The shim releases claims when the driver cannot. It outlives `helm uninstall`, until no claim is left.
shim:
  enabled: true
  # What is set here overrides `image` for the shim, so that upgrades of the driver can leave it running.
  image: {}
  resources:
    requests:
      cpu: 10m
      memory: 48Mi

# The retirer removes the shim, and then itself, once an uninstall no longer needs them.
retirer:
  nodeSelector: {}
  tolerations:
    - operator: Exists
      effect: NoSchedule
  resources:
    requests:
      cpu: 5m
      memory: 96Mi
