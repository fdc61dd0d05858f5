# Two containers run on one GPU at the same time. Each process gets at most half of its threads and 10 GiB.
# It needs the chart value mps.enabled.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mps
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
      config:
        - requests: [gpu]
          opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: MPS
                mpsConfig:
                  defaultActiveThreadPercentage: 50
                  defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: mps
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: mps
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command:
        - sh
        - -c
        - echo get_default_active_thread_percentage | nvidia-cuda-mps-control; trap exit TERM; sleep infinity & wait
      resources:
        claims:
          - name: gpu
    - name: second
      image: debian:13-slim
      command:
        - sh
        - -c
        - echo get_default_active_thread_percentage | nvidia-cuda-mps-control; trap exit TERM; sleep infinity & wait
      resources:
        claims:
          - name: gpu
