# For GKE Standard. NOT TRIED on the real platform.
# Create the GPU node pools with the label below and gpu-driver-version=disabled, and install the NVIDIA driver
# with Google's installer DaemonSet.

nvidiaDriverRoot: /home/kubernetes/bin/nvidia

# This label turns GKE's device plugin off. Pools without it keep their plugin, and get no pods of ours.
nodeSelector:
  gke-no-default-nvidia-gpu-device-plugin: "true"

# GKE refuses system-node-critical outside kube-system without it.
priorityQuota:
  create: true
