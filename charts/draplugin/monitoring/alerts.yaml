# A plain Prometheus rule file. It needs the target labels job="draplugin", node and component.
# Each rule aggregates the pod away, so that a rollout does not start its wait again.
groups:
  - name: draplugin.gpus
    rules:
      - record: draplugin:faulty_gpu
        expr: |
          group by (node, uuid, health, reason) (draplugin_gpu_health{health=~"Unhealthy|Degraded"})
          unless on (node, uuid) draplugin_gpu_cordoned == 1

      - record: draplugin:newly_faulty_gpu
        expr: draplugin:faulty_gpu unless draplugin:faulty_gpu offset 15m

      # One of four or more that got the same fault within 15 minutes, for as long as it has that.
      # A large fleet always has a few failed GPUs, and those must not hide the next.
      - record: draplugin:gpu_of_a_burst
        expr: |
          draplugin:newly_faulty_gpu and on (health, reason) count by (health, reason) (draplugin:newly_faulty_gpu) >= 4
          or draplugin:faulty_gpu and draplugin:gpu_of_a_burst

      - record: draplugin:common_fault
        expr: count by (health, reason) (draplugin:gpu_of_a_burst) >= 4

      # These get no alerts of their own.
      - record: draplugin:gpu_with_common_fault
        expr: |
          group by (node, gpu) (
            draplugin_gpu_health
            and on (node, uuid, health, reason) draplugin:gpu_of_a_burst
            and on (health, reason) draplugin:common_fault
          )

      - alert: DrapluginManyGPUsUnhealthy
        expr: max by (reason) (draplugin:common_fault{health="Unhealthy"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Many GPUs are unhealthy for one reason
          description: '{{ $value }} GPUs have failed ({{ $labels.reason }}). Suspect what they share, such as the NVIDIA driver or a grade.'
          action: Run 'draplugin gpu list --code {{ $labels.reason }}' for the GPUs and their pods.
          runbook: docs/runbook.md#drapluginmanygpusunhealthy

      - alert: DrapluginManyGPUsDegraded
        expr: max by (reason) (draplugin:common_fault{health="Degraded"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Many GPUs are degraded for one reason
          description: '{{ $value }} GPUs have a fault ({{ $labels.reason }}), but work and are still given to claims.'
          action: Run 'draplugin gpu list --code {{ $labels.reason }} -o wide' for the GPUs and the cure.
          runbook: docs/runbook.md#drapluginmanygpusdegraded

      - alert: DrapluginBrakeEngaged
        expr: count(max by (node, gpu) (draplugin_gpu_braked) == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Evictions and resets wait for the fleet's brake
          description: Too many GPUs have failed in a short time, or the brake does not answer. Pods stay on failed GPUs.
          action: Run 'draplugin brake' to see why, and 'draplugin brake release' to go on.
          runbook: docs/runbook.md#drapluginbrakeengaged

      # A MIG instance can fail with its GPU, or alone; then its health has the instance's name as `gpu`.
      - alert: DrapluginPodOnUnhealthyGPU
        expr: |
          max by (node, gpu, workload_namespace, workload_pod) (
            draplugin_gpu_holder{workload_pod!=""}
            or label_replace(draplugin_gpu_holder{workload_pod!=""}, "gpu", "$1", "device", "(.*)")
          )
          * on (node, gpu) group_left (reason)
          topk by (node, gpu) (1, draplugin_gpu_health{health="Unhealthy"})
          unless on (node, gpu) draplugin:gpu_with_common_fault
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pod {{ $labels.workload_namespace }}/{{ $labels.workload_pod }} holds {{ $labels.gpu }} on {{ $labels.node }}, which is unhealthy
          description: The GPU has failed ({{ $labels.reason }}), so the pod's work has probably stopped.
          action: Run 'kubectl -n {{ $labels.workload_namespace }} delete pod {{ $labels.workload_pod }}', so that its replacement gets another GPU.
          runbook: docs/runbook.md#drapluginpodonunhealthygpu

      - alert: DrapluginGPUUnhealthy
        expr: |
          max by (node, gpu, uuid, reason) (draplugin_gpu_health{health="Unhealthy"})
          unless on (node, gpu) draplugin:gpu_with_common_fault
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.node }} is unhealthy
          description: It has failed ({{ $labels.reason }}), and is given to no new claim.
          action: Run 'draplugin gpu list --node {{ $labels.node }}', which says whether to reset it, reboot or replace it.
          runbook: docs/runbook.md#draplugingpuunhealthy

      - alert: DrapluginGPUNeedsRepair
        expr: |
          max by (node, gpu, uuid, repair) (draplugin_gpu_needs_repair) == 1
          unless on (node, gpu) draplugin:gpu_with_common_fault
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A reset cannot cure GPU {{ $labels.gpu }} on {{ $labels.node }}
          description: Its reset is unsupported or has failed, or its fault keeps returning. What would help is to {{ $labels.repair }}.
          action: Run 'draplugin gpu history {{ $labels.gpu }} --node {{ $labels.node }}', then reboot the node or replace the GPU.
          runbook: docs/runbook.md#draplugingpuneedsrepair

      - alert: DrapluginGPUKeepsFailing
        expr: |
          max by (node, gpu, uuid) (draplugin_gpu_recent_failures) >= 3
          unless on (node, gpu) last_over_time(draplugin:gpu_with_common_fault[15m])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.node }} has failed three times or more in a day
          description: Each failure costs some pod its work, even if a reset brings the GPU back.
          action: Run 'draplugin gpu history {{ $labels.gpu }} --node {{ $labels.node }}', and drain the GPU if no one workload is to blame.
          runbook: docs/runbook.md#draplugingpukeepsfailing

      - alert: DrapluginGPUResetFailed
        expr: |
          sum by (node, gpu) (increase(draplugin_gpu_resets_total{outcome="error"}[15m])) > 0
          unless on (node, gpu) last_over_time(draplugin:gpu_with_common_fault[15m])
        for: 1m
        labels: {severity: info}
        annotations:
          summary: A reset of GPU {{ $labels.gpu }} on {{ $labels.node }} has failed
          description: The driver tries up to three times, and then asks for a reboot.
          action: Run 'draplugin gpu history {{ $labels.gpu }} --node {{ $labels.node }}', and end any process that it names.
          runbook: docs/runbook.md#draplugingpuresetfailed

      - alert: DrapluginPodsEvicted
        expr: |
          sum by (node, gpu) (increase(draplugin_evictions_total[15m])) > 0
          unless on (node, gpu) last_over_time(draplugin:gpu_with_common_fault[15m])
        for: 1m
        labels: {severity: info}
        annotations:
          summary: Pods were evicted from GPU {{ $labels.gpu }} on {{ $labels.node }}
          description: The GPU has failed. Pods that have a controller are made again on other GPUs.
          action: Run 'draplugin gpu history {{ $labels.gpu }} --node {{ $labels.node }}' for the pods, and start again those that have no controller.
          runbook: docs/runbook.md#drapluginpodsevicted

      - alert: DrapluginGPUDegraded
        expr: |
          max by (node, gpu, uuid, reason) (draplugin_gpu_health{health="Degraded"})
          unless on (node, uuid) draplugin_gpu_cordoned == 1
          unless on (node, gpu) draplugin:gpu_with_common_fault
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.node }} is degraded
          description: It has a fault ({{ $labels.reason }}), but works and is still given to claims.
          action: Run 'draplugin gpu list --node {{ $labels.node }}' for the cure, and cordon the GPU if that has to wait.
          runbook: docs/runbook.md#draplugingpudegraded

      - alert: DrapluginGPUDirty
        expr: max by (node, gpu, uuid) (draplugin_gpu_dirty) == 1 unless on (node, uuid) draplugin_gpu_cordoned == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The memory of {{ $labels.gpu }} on {{ $labels.node }} is held outside any claim
          description: It is given to no claim until that memory is free.
          action: Run 'draplugin gpu list --node {{ $labels.node }}', and end the process that it names.
          runbook: docs/runbook.md#draplugingpudirty

      - alert: DrapluginGPUHealthUnknown
        expr: |
          max by (node, gpu, uuid) (draplugin_gpu_health{health="Unknown"})
          and on (node) (draplugin_mode{mode="Blind"} == 1 unless on (mode) draplugin:common_mode)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The health of {{ $labels.gpu }} on {{ $labels.node }} is unknown
          description: NVML hangs or fails, so a fault would go unseen.
          action: Run nvidia-smi on {{ $labels.node }}. If that hangs too, drain the node and reboot it.
          runbook: docs/runbook.md#draplugingpuhealthunknown

      - alert: DrapluginGPULeftOut
        expr: |
          max by (node) (draplugin_mode{mode="Partial"}) == 1
          unless on (node) draplugin_gpu_health{health="Unhealthy"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} offers only some of its GPUs
          description: Discovery could not use the others.
          action: Run 'draplugin gpu list --node {{ $labels.node }}', whose first line names them and says why.
          runbook: docs/runbook.md#draplugingpuleftout

      # The driver counts the time, since a scrape would miss work between two of them.
      - alert: DrapluginGPUHeldIdle
        expr: max by (node, gpu, uuid, claim, workload_namespace, workload_pod) (draplugin_gpu_idle_seconds) >= 3600
        for: 5m
        labels: {severity: info}
        annotations:
          summary: Pod {{ $labels.workload_namespace }}/{{ $labels.workload_pod }} holds {{ $labels.gpu }} on {{ $labels.node }}, which has been idle for over an hour
          description: The GPU has shown no work under claim {{ $labels.claim }}, and others may be waiting for it.
          action: Run 'draplugin top --idle 1h -n {{ $labels.workload_namespace }}', and ask the pod's owner whether it is still needed.
          runbook: docs/runbook.md#draplugingpuheldidle

  - name: draplugin.nodes
    rules:
      # The offset leaves out nodes that are only starting, of which a large fleet always has some.
      - record: draplugin:common_mode
        expr: |
          count by (mode) (
            max by (node, mode) (draplugin_mode{mode=~"NoGPUs|NoDisk|Blind|Yielding"}) == 1
            and max by (node, mode) (draplugin_mode offset 5m) == 1
          ) >= 4

      - alert: DrapluginManyNodesInTrouble
        expr: draplugin:common_mode
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Many nodes are in the mode {{ $labels.mode }}
          description: '{{ $value }} nodes offer no GPUs, or cannot watch them. Suspect what was last changed on all of them.'
          action: Run 'draplugin doctor' for the nodes and the cause.
          runbook: docs/runbook.md#drapluginmanynodesintrouble

      - alert: DrapluginNoGPUs
        expr: max by (node) (draplugin_mode{mode=~"NoGPUs|NoDisk"} unless on (mode) draplugin:common_mode) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} offers no GPUs
          description: The NVIDIA driver is missing, incomplete or does not answer, or the disk is full.
          action: Run 'draplugin gpu list --node {{ $labels.node }}' for what is missing, and check nvidiaDriverRoot.
          runbook: docs/runbook.md#drapluginnogpus

      - alert: DrapluginYielding
        expr: max by (node) (draplugin_mode{mode="Yielding"} unless on (mode) draplugin:common_mode) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} leaves its GPUs to another plugin
          description: A device plugin or another DRA driver offers the same GPUs.
          action: Run 'draplugin gpu list --node {{ $labels.node }}' for its name, and take one of the two off the node.
          runbook: docs/runbook.md#drapluginyielding

      - alert: DrapluginLeftPaused
        expr: max by (node) (draplugin_mode{mode="Paused"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} has been paused for an hour, and offers no GPUs
          description: Someone ran 'draplugin gpu pause', and nobody has resumed it.
          action: If the work on the node is done, run 'draplugin gpu resume --node {{ $labels.node }}'.
          runbook: docs/runbook.md#drapluginleftpaused

      - alert: DrapluginNotPublishing
        expr: time() - max by (node) (draplugin_last_publish_timestamp_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The ResourceSlices of {{ $labels.node }} are not kept up to date
          description: The driver cannot reach the API server or is refused, so the scheduler may use a failed GPU.
          action: Read the error in the log of the driver's pod on {{ $labels.node }}.
          runbook: docs/runbook.md#drapluginnotpublishing

      - alert: DrapluginDriverAbsent
        expr: max by (node) (draplugin_driver_present) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No driver is at work on {{ $labels.node }}
          description: Its pod is missing, crashing or frozen. GPU pods can be deleted there, but none can start.
          action: Run 'draplugin status', and describe the driver's pod on {{ $labels.node }}.
          runbook: docs/runbook.md#draplugindriverabsent

      - alert: DrapluginShimDown
        expr: |
          max by (node) (up{job="draplugin", component="shim"}) == 0
          and on (node) up{job="draplugin"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The shim on {{ $labels.node }} is down
          description: Its pod is crashing or frozen. If the driver fails too, GPU pods will stick in Terminating.
          action: Describe the shim's pod on {{ $labels.node }}, and read its log.
          runbook: docs/runbook.md#drapluginshimdown

  - name: draplugin.claims
    rules:
      # A process that cannot be scraped counts as not answering the kubelet. One that yields does so on purpose.
      - alert: DrapluginNobodyAnswers
        expr: |
          group by (node) (up{job="draplugin"})
          unless on (node) draplugin_in_front == 1
          unless on (node) draplugin_mode{mode="Yielding"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Nobody answers the kubelet on {{ $labels.node }}
          description: Driver and shim are down, out of reach or not registered, so GPU pods can neither start nor be deleted.
          action: Check that {{ $labels.node }} is up, then run 'draplugin why' for the stuck pods and their fix.
          runbook: docs/runbook.md#drapluginnobodyanswers

      # The kubelet tries a prepare again within 90 s, so one stuck pod keeps this true, and one failure does not.
      - alert: DrapluginCallsFailing
        expr: sum by (node, call) (increase(draplugin_calls_total{outcome="error"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The kubelet's {{ $labels.call }} calls keep failing on {{ $labels.node }}
          description: A claim is refused again and again, so its pod is stuck.
          action: Run 'draplugin why' for the pod, the error and the fix.
          runbook: docs/runbook.md#draplugincallsfailing

      # The kubelet gives up after 45 s, and so should every call.
      - alert: DrapluginCallStuck
        expr: max by (node) (draplugin_oldest_call_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A call from the kubelet hangs on {{ $labels.node }}
          description: It has outlived the kubelet's deadline, which points to a hung disk or GPU.
          action: Read the kernel's log on {{ $labels.node }}, then delete the driver's pod there.
          runbook: docs/runbook.md#draplugincallstuck

      - alert: DrapluginUndoStuck
        expr: max by (node, gpu) (draplugin_oldest_undo_age_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An unprepared claim's changes to {{ $labels.gpu }} on {{ $labels.node }} are not undone
          description: The GPU is still in use or does not answer, and no new claim can start on it.
          action: Read the driver's log on {{ $labels.node }}, and end the process that still uses the GPU.
          runbook: docs/runbook.md#drapluginundostuck

      - alert: DrapluginLongDrain
        expr: max by (node) (draplugin_draining * draplugin_claims) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The last draplugin pod on {{ $labels.node }} has been Terminating for an hour
          description: It was removed while pods still hold GPUs. If the node reboots, they will stick.
          action: Bring draplugin back to {{ $labels.node }}, or delete the GPU pods there.
          runbook: docs/runbook.md#drapluginlongdrain
