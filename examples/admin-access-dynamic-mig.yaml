# As admin-access.yaml, for an install with dynamicMig. There, GPUs that are in use can be had only through this class.
apiVersion: v1
kind: Namespace
metadata:
  name: mig-monitoring
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: admin-access
  namespace: mig-monitoring
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: monitor.gpu.nvidia.com
            allocationMode: All
            adminAccess: true
            tolerations:
              - {operator: Exists, effect: NoSchedule}
              - {operator: Exists, effect: NoExecute}
---
apiVersion: v1
kind: Pod
metadata:
  name: admin-access
  namespace: mig-monitoring
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: admin-access
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
