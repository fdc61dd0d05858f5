# For OpenShift, with the GPU Operator. NOT TRIED on the real platform.
# Turn the Operator's device plugin off (devicePlugin.enabled in its ClusterPolicy).
# The chart grants its pods their SCCs when the server has OpenShift's API. `helm template` cannot see that, so
# give it --api-versions security.openshift.io/v1.

nvidiaDriverRoot: /run/nvidia/driver

# As the Operator's device plugin has them.
gpuDirect: {gdrcopy: auto, gds: auto, mofed: auto}

driver:
  # As in gpu-operator.yaml. Before Operator 26.7, and in its gpuCluster mode, no node has the label:
  # add --set driver.nodeSelector=null.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
