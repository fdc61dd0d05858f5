# A MIG instance that an admin has made. On a fake H100: draplugin fake mig gpu-0 1g.10gb --node NODE
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: static-mig
spec:
  spec:
    devices:
      requests:
        - name: mig
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
---
apiVersion: v1
kind: Pod
metadata:
  name: static-mig
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: static-mig
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
