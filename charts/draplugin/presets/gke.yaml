# For GKE Standard. NOT TRIED on the real platform.
# Create the GPU node pools with both labels below and gpu-driver-version=disabled, and install the NVIDIA driver
# with Google's installer DaemonSet. Pools that lack either label get no pods of ours.

nvidiaDriverRoot: /home/kubernetes/bin/nvidia
# Container-Optimized OS runs no program from most of /var.
hookDir: /home/kubernetes/bin/draplugin

nodeSelector:
  # This turns GKE's device plugin off.
  gke-no-default-nvidia-gpu-device-plugin: "true"
  # Without this, the cluster autoscaler waits for nvidia.com/gpu on the node, and counts it as unready for good.
  cloud.google.com/gke-nvidia-gpu-dra-driver: "true"

# GKE refuses system-node-critical outside kube-system without it.
priorityQuota:
  create: true
