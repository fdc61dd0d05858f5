# A pod written for NVIDIA's device plugin and its mixed MIG strategy. Needs the DRAExtendedResource gate, and
# either an admin's instance of this profile or the chart value dynamicMig.
apiVersion: v1
kind: Pod
metadata:
  name: extended-resource-mig
spec:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        limits:
          nvidia.com/mig-1g.10gb: 1
