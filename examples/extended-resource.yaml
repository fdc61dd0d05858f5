# A pod written for NVIDIA's device plugin. Needs the DRAExtendedResource gate.
apiVersion: v1
kind: Pod
metadata:
  name: extended-resource
spec:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        limits:
          nvidia.com/gpu: 1
