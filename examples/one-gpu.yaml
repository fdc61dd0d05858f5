# A pod with one GPU to itself. For Kubernetes 1.34 or later; docs/install.md has the form for 1.32 and 1.33.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: one-gpu
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: one-gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
