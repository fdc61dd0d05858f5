image:
  repository: draplugin
  # Empty means the chart's appVersion. Quote one that looks like a number.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# These change the objects' names. The label app.kubernetes.io/name stays, since the commands find our pods by it.
nameOverride: ""
fullnameOverride: ""
# On every object and pod.
commonLabels: {}
podLabels: {}
podAnnotations: {}
serviceAccount:
  annotations: {}
# For the driver alone. The shim must start even after an uninstall has removed whatever these refer to.
extraEnv: []
extraArgs: []
extraVolumes: []
extraVolumeMounts: []

# The default lets manifests for NVIDIA's DRA driver work unchanged.
driverName: gpu.nvidia.com

# The kubelet's --root-dir.
# k0s: /var/lib/k0s/kubelet. MicroK8s: /var/snap/microk8s/common/var/lib/kubelet.
kubeletDir: /var/lib/kubelet
# Where the container runtime looks for CDI specs.
cdiDir: /var/run/cdi
# Where on the host the NVIDIA driver is. GPU Operator: /run/nvidia/driver. GKE: /home/kubernetes/bin/nvidia.
nvidiaDriverRoot: /
# NVIDIA's nvidia-cdi-hook: auto (the image's, or else the node's), none, or its path on the host.
cdiHook: auto
# Where on the host the image's hook is put. Any user must be able to enter it, and it must not be mounted noexec.
hookDir: /var/lib/draplugin
# Mount Kubernetes' device metadata file into containers, under /var/run/kubernetes.io.
deviceMetadata: true

# Give each Node the labels of GPU Feature Discovery, such as nvidia.com/gpu.product, while that does not run there.
nodeLabels:
  enabled: false
  # How they describe static MIG instances: single or mixed.
  migStrategy: single

# The devices of GDRCopy, GPUDirect Storage and InfiniBand, for every pod that asks for nvidia.com/gpu or the like.
# false is the device plugin's default. auto is GPU Operator's: gdrcopy where the kernel module gdrdrv is loaded, and
# the others where nvidia_fs is. Whatever these say, a claim can ask with the annotation draplugin/gpu-direct.
gpuDirect:
  gdrcopy: false
  gds: false
  mofed: false

# More than 0 replaces NVML by made-up GPUs, on every node that nodeSelector and affinity allow.
fakeGpus:
  count: 0
  # t4, l4, a100-40, a100-80, a100-pcie, h100, h200, b200, rtx-pro-6000, gb10 or v100
  model: h100

# GPUs to leave alone, by UUID, PCI address or index.
excludeGpus: []

health:
  # Grades that replace the catalogue's: ignore, degraded or unhealthy. For example {"13": unhealthy}.
  xids: {}
  unknownXids: degraded
  pollSeconds: 5
  # How long a repaired GPU must stay clean before it returns. It doubles with each relapse.
  settleSeconds: 60
  # How long a GPU may take to join its NVLink fabric. It is withheld meanwhile, and Unhealthy afterwards.
  fabricSeconds: 300
  # false offers a GPU that has not joined. For Fabric Manager's FABRIC_MODE=1, where one joins with its partition.
  requireFabric: true
  # Evict the pods of a GPU that has failed. This lets each node's driver delete that node's pods, and taint the node.
  evict: false
  # Reset a failed GPU once no container has it, if a reset can cure its fault.
  autoReset: false
  # Only say what those two would do. With neither of them on, say what both would.
  dryRun: false
  # Keep the condition GPUUnhealthy on each Node, for node auto-repair.
  nodeCondition: false
  # How often to test a GPU that nobody has, such as 24h. Empty for never; a suspected GPU is tested in any case.
  testIdle: ""

# Evictions and resets stop, until `draplugin brake release`, once more than this part of the fleet's GPUs has failed
# within this time. One failure is always handled. With 100 they never stop.
brake:
  percent: 10
  seconds: 600

# Offer every MIG profile, and make each instance when a claim needs it. Needs the DRAPartitionableDevices gate.
dynamicMig: false
# Let several claims have one device: a number of shares, memory or unlimited. Accounting, not isolation.
# Needs the DRAConsumableCapacity gate.
consumableShares: ""

# NVIDIA's Multi-Process Service, for claims with `strategy: MPS`. It adds a privileged pod to each GPU node.
mps:
  enabled: false
  # Limit each share of memory (see consumableShares) through MPS, even if its claim does not ask for MPS.
  enforceShares: false
  # The rest cannot be set for a node group. A claim's containers share a /dev/shm of this size with its daemon.
  shmSize: 4Gi
  # As shim.image.
  image: {}
  resources:
    requests:
      cpu: 100m
      memory: 128Mi

# Other settings for the nodes that have all of a group's labels. The first group that matches counts.
# A group can set dynamicMig, consumableShares, excludeGpus, health, mps and fakeGpus, and inherits the rest.
#   - {name: inference, nodeSelector: {pool: inference}, dynamicMig: true, health: {evict: true}}
nodeGroups: []

# A DeviceClass named after the driver for whole GPUs, and mig.nvidia.com for MIG instances.
deviceClass:
  create: true
  # Pods may ask for this in their resource limits, where the DRAExtendedResource gate is on. Empty for none.
  # auto is nvidia.com/gpu, unless driverName is not the default or that would take the name from other GPUs.
  extendedResourceName: auto
  # Put that name on the class of whole GPUs itself, and not on extended.<driverName>, so that one quota covers both
  # claims and limits. That class then leaves out the nodes whose kubelet has the gate off.
  sharedQuota: false
  # Each of these gets a class too, and a resource such as nvidia.com/mig-1g.10gb. Before Kubernetes 1.36 that needs
  # dynamicMig or extendedResourceGate. These are the A100's, H100's, H200's, B200's and RTX PRO 6000's.
  migProfiles: [
    1g.5gb, 2g.10gb, 3g.20gb, 4g.20gb, 7g.40gb,
    1g.10gb, 1g.20gb, 2g.20gb, 3g.40gb, 4g.40gb, 7g.80gb,
    1g.18gb, 1g.35gb, 2g.35gb, 3g.71gb, 4g.71gb, 7g.141gb,
    1g.23gb, 1g.45gb, 2g.45gb, 3g.90gb, 4g.90gb, 7g.180gb,
    1g.24gb, 2g.48gb, 4g.96gb,
  ]
  # Set this if you have turned the DRAExtendedResource gate on in Kubernetes 1.34 or 1.35, which the chart cannot see.
  extendedResourceGate: false

# text or json
logFormat: text
# debug, info, warning or error
logLevel: info

# Prometheus metrics from each of our pods on a node. The last three need the first.
metrics:
  enabled: false
  port: 9401
  # For the Prometheus Operator.
  podMonitor: {create: false, labels: {}}
  alerts: {create: false, labels: {}}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: {create: false, labels: {grafana_dashboard: "1"}}

# Confines each node's token to that node's ResourceSlices, claims and Node.
# It also keeps a rollout from deleting a node's working pod in favour of one that cannot start.
# health.evict, health.nodeCondition and nodeLabels.enabled need it.
admissionPolicy:
  create: true
  # What happens to a claim, template or class whose config the driver would refuse: warn, deny or ignore.
  configMistakes: warn

# Allows only the traffic that our pods need, for a namespace that denies the rest.
networkPolicy:
  create: false
  # The ports on which pods reach the API server, before or after the Service's translation.
  apiServerPorts: [443, 6443]
  # Who may scrape metrics, as a NetworkPolicy's `from`. Empty means anyone.
  metricsFrom: []
  # Where the API server's requests to pods come from, as a NetworkPolicy's `from`. `draplugin top` needs it. Empty means nobody.
  topFrom: []

# Empty means the newest that the server has. Set it (v1, v1beta2 or v1beta1) for `helm template` before 1.34.
resourceApiVersion: ""

# For the driver and the shim (see `shim` below) alike. With no affinity and no nodeSelector, they run on nodes that carry a
# usual NVIDIA GPU label; with fake GPUs, on every node.
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
# The retirer has it too.
priorityClassName: system-node-critical
# GKE refuses system-* priorities outside kube-system without a quota for them.
priorityQuota:
  create: true
# The share of nodes that run an old and a new pod side by side during a rollout.
maxSurge: 25%
# How long a deleted driver or shim pod may stay to unprepare its node's claims, if no other pod can: a year.
drainSeconds: 31536000

driver:
  # For the driver alone, on top of nodeSelector. Under GPU Operator 26.7+: {nvidia.com/gpu.deploy.client: "true"}
  nodeSelector: {}
  resources:
    requests:
      # Far more than it uses, since on a busy node this sets its share of the processor.
      cpu: 100m
      memory: 128Mi

# The shim is a small pod beside each driver, which unprepares claims when the driver cannot.
# It outlives `helm uninstall`, until no claim is left.
shim:
  enabled: true
  # What is set here overrides `image` for the shim alone, so that upgrades of the driver can leave it running.
  # With a tag or repository of its own, it does not take over image.digest.
  image: {}
  resources:
    requests:
      cpu: 25m
      memory: 48Mi

# The retirer is one Deployment for the cluster. After an uninstall it removes the shim, and then itself, once no
# node needs them. It also keeps the brake.
retirer:
  nodeSelector: {}
  # Not every taint: it would then come straight back to a node that is being drained.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: nvidia.com/gpu, operator: Exists}
  resources:
    requests:
      cpu: 5m
      memory: 96Mi
