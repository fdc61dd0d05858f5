# For nodes whose NVIDIA driver is the GPU Operator's. NOT TRIED on the real platform.
# Turn the Operator's device plugin off (devicePlugin.enabled=false), and do not run NVIDIA's DRA driver.

# If the NVIDIA driver is on the host instead (the Operator's driver.enabled=false), make this /.
nvidiaDriverRoot: /run/nvidia/driver

# As the Operator's device plugin has them.
gpuDirect: {gdrcopy: auto, gds: auto, mofed: auto}

driver:
  # The Operator pauses this label to get NVML's users off a node before it unloads the NVIDIA driver. The shim
  # must not select it: it stays, to unprepare the claims of the pods that the Operator evicts next.
  # Before Operator 26.7, and in its gpuCluster mode, no node has the label:
  # add --set driver.nodeSelector=null.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
