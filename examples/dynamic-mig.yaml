# Two MIG instances of one H100, made for this pod and destroyed after it. Needs the chart value dynamicMig.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: dynamic-mig
spec:
  spec:
    devices:
      requests:
        - name: large
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
        - name: small
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: v1
kind: Pod
metadata:
  name: dynamic-mig
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: dynamic-mig
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
