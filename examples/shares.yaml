# Pods of two namespaces each book 30Gi of a GPU, and may get the same one. Needs the chart value consumableShares.
# This is accounting: nothing stops either pod from using more.
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: share
  namespace: team-a
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests:
                memory: 30Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: share
  namespace: team-a
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: share
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-b
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: share
  namespace: team-b
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests:
                memory: 30Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: share
  namespace: team-b
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: share
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
