# For EKS, with the NVIDIA variants of Amazon Linux 2023 and Bottlerocket. NOT TRIED on the real platform.
# Run no NVIDIA device plugin. Bottlerocket has one built in, which 1.63 and later can turn off:
# settings.kubelet-device-plugins.nvidia.enabled = false

nvidiaDriverRoot: /

# Nodes that you or Karpenter have labelled, except those of Auto Mode, whose GPUs AWS manages itself.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [auto]}
        - matchExpressions:
            - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
