{{- range $part := include "draplugin.nodeParts" . | splitList " " }}
{{- $this := dict "root" $ "part" $part }}
{{- $values := $.Values }}
{{- $isDriver := eq $part "driver" }}
{{- $fake := ($values.fakeGpus).count | default 0 | int }}
{{- $metricsPort := and ($values.metrics).enabled (($values.metrics).port | default 9401) | default "" }}
{{- $kubeletDir := $values.kubeletDir | trim | clean }}
{{- $cdiDir := $values.cdiDir | trim | clean }}
{{- /* The driver keeps its fake hardware beside the shared directory, out of the shim's reach. */}}
{{- $stateDir := printf "%s/plugins/%s%s" $kubeletDir $values.driverName ($isDriver | ternary "" "/draplugin") }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "draplugin.metadata" $this }}
spec:
  selector:
    matchLabels:
      {{- include "draplugin.selector" $this | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ $values.maxSurge }}, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "draplugin.selector" $this | nindent 8 }}
      annotations:
        # Stay while an autoscaler empties the node, and do not keep it from doing so.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
    spec:
      serviceAccountName: {{ include "draplugin.name" $this }}
      {{- with $values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      # The pod goes as soon as its drain is over, which is usually at once.
      terminationGracePeriodSeconds: {{ $values.drainSeconds | int64 }}
      # So that the pause container reaps orphans, such as the NVML workers of a driver that has crashed.
      shareProcessNamespace: true
      enableServiceLinks: false
      {{- range $key := list "imagePullSecrets" "tolerations" "affinity" }}
      {{- with get $values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with merge (dict) ((get $values $part | default dict).nodeSelector | default dict) ($values.nodeSelector | default dict) }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if not (or $values.affinity $values.nodeSelector $fake) }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
              {{- range list "10de" "0300_10de" "0302_10de" }}
              - matchExpressions: [{key: feature.node.kubernetes.io/pci-{{ . }}.present, operator: In, values: ["true"]}]
              {{- end }}
              - matchExpressions: [{key: feature.node.kubernetes.io/cpu-model.vendor_id, operator: In, values: [NVIDIA]}]
              - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
      {{- end }}
      containers:
        - name: {{ $part }}
          {{- include "draplugin.image" $this | nindent 10 }}
          command:
            - sh
            - -c
            - |
              {{- $.Files.Get "supervise.sh" | trim | nindent 14 }}
            - supervise
            - {{ $isDriver | ternary "serve" "shim" }}
          env:
            - name: DRAPLUGIN_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: DRAPLUGIN_DRIVER_NAME, value: {{ $values.driverName | quote }}}
            - {name: DRAPLUGIN_KUBELET_DIR, value: {{ include "draplugin.literal" $kubeletDir }}}
            - {name: DRAPLUGIN_SUPERVISED, value: "true"}
            - {name: DRAPLUGIN_CDI_DIR, value: /cdi}
            - {name: DRAPLUGIN_PROBE_PORT, value: "8081"}
            - {name: DRAPLUGIN_METRICS_PORT, value: {{ $metricsPort | quote }}}
            - {name: DRAPLUGIN_LOG_FORMAT, value: {{ $values.logFormat | default "text" | quote }}}
            {{- if $isDriver }}
            - {name: DRAPLUGIN_HOST_ROOT, value: /host}
            # A node that is itself a container, as in kind, shows a boot ID of its own there.
            - {name: DRAPLUGIN_BOOT_ID_FILE, value: /host/proc/sys/kernel/random/boot_id}
            - {name: DRAPLUGIN_DYNAMIC_MIG, value: {{ $values.dynamicMig | default false | quote }}}
            - {name: DRAPLUGIN_CONSUMABLE_SHARES, value: {{ $values.consumableShares | default "" | quote }}}
            - {name: DRAPLUGIN_EXCLUDE_GPUS, value: {{ $values.excludeGpus | default list | join "," | quote }}}
            {{- range $key, $value := omit ($values.health | default dict) "xids" }}
            - {name: DRAPLUGIN_{{ $key | snakecase | upper }}, value: {{ $value | quote }}}
            {{- end }}
            - {name: DRAPLUGIN_XIDS, value: "{{ range $xid, $grade := ($values.health).xids }}{{ $xid }}={{ $grade | trim }},{{ end }}"}
            {{- end }}
            {{- if and $isDriver $fake }}
            - {name: DRAPLUGIN_FAKE_GPUS, value: {{ $fake | quote }}}
            - {name: DRAPLUGIN_FAKE_MODEL, value: {{ $values.fakeGpus.model | default "h100" | quote }}}
            {{- else if $isDriver }}
            - {name: DRAPLUGIN_DRIVER_ROOT, value: {{ include "draplugin.literal" $values.nvidiaDriverRoot }}}
            - {name: DRAPLUGIN_CDI_HOOK, value: {{ include "draplugin.literal" ($values.cdiHook | default "auto") }}}
            {{- end }}
          ports:
            - {name: probes, containerPort: 8081}
            {{- with $metricsPort }}
            - {name: metrics, containerPort: {{ . }}}
            {{- end }}
          lifecycle:
            preStop:
              exec: {command: [draplugin, drain]}
          # A failed probe restarts nothing for a year, unless it has a grace period of its own.
          startupProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 1
            failureThreshold: 300
            terminationGracePeriodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 2
            terminationGracePeriodSeconds: 2
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 4
            timeoutSeconds: 3
          {{- with (get $values $part | default dict).resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            runAsUser: 0
            {{- if $isDriver }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            # SELinux would keep an ordinary container from the kubelet's directory and the driver's socket.
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            # For the kubelet's list of claims, which it replaces by renaming.
            - {name: kubelet, mountPath: {{ $kubeletDir | quote }}, readOnly: true, mountPropagation: HostToContainer}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubeletDir | quote }}}
            - {name: state, mountPath: {{ $stateDir | quote }}}
            - {name: cdi, mountPath: /cdi}
            {{- if $isDriver }}
            # NVML looks here for nvidia-persistenced. The driver keeps a link to the node's socket in it.
            - {name: persistenced, mountPath: /run/nvidia-persistenced}
            {{- end }}
            {{- if and $isDriver (not $fake) }}
            # The whole host, since a mount of the driver root alone goes stale when a driver container restarts.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- else if $isDriver }}
            # To see whether a force-deleted pod still runs.
            - {name: host, mountPath: /host/proc, readOnly: true}
            {{- end }}
      volumes:
        - {name: kubelet, hostPath: {path: {{ $kubeletDir | quote }}, type: Directory}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $kubeletDir | quote }}, type: Directory}}
        - {name: state, hostPath: {path: {{ $stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: {{ $cdiDir | quote }}, type: DirectoryOrCreate}}
        {{- if $isDriver }}
        - {name: persistenced, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: host, hostPath: {path: {{ gt $fake 0 | ternary "/proc" "/" }}, type: Directory}}
        {{- end }}
{{- end }}
