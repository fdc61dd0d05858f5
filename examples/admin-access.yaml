# A monitoring pod that sees every whole GPU of its node, also those that other pods hold.
# A GPU in MIG mode is not in this class, so the pod does not see it.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-monitoring
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: admin-access
  namespace: gpu-monitoring
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            allocationMode: All
            adminAccess: true
            tolerations:
              # Or one unhealthy or cordoned GPU would keep the pod Pending.
              - {operator: Exists, effect: NoSchedule}
              # Or it would have the pod evicted. A toleration that names no effect does not prevent that.
              - {operator: Exists, effect: NoExecute}
---
apiVersion: v1
kind: Pod
metadata:
  name: admin-access
  namespace: gpu-monitoring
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
