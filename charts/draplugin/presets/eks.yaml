# For EKS, with the NVIDIA variants of Amazon Linux 2023 and Bottlerocket. NOT TRIED on the real platform.
# Label the node groups or NodePools that are for draplugin nvidia.com/gpu.present=true, and run no NVIDIA device plugin
# on them. Bottlerocket has one built in, which 1.63 and later can turn off:
# settings.kubelet-device-plugins.nvidia.enabled = false
#
# Under Karpenter, label only NodePools that have spec.replicas. It launches no node for a claim, and one that it
# launches for nvidia.com/gpu needs a device plugin, or is never initialized and so never consolidated.

nvidiaDriverRoot: /

affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
            # In Auto Mode, AWS manages the GPUs itself.
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [auto]}
            # cluster-autoscaler counts a node with this label as unready unless a device plugin runs there.
            - {key: k8s.amazonaws.com/accelerator, operator: DoesNotExist}
