{{- /* The driver: the privileged pod on each GPU node. What it has in common with the shim is in _node.tpl. */}}
{{- $this := dict "root" . "part" "driver" }}
{{- $fake := (.Values.fakeGpus).count | default 0 | int }}
{{- $kubeletDir := .Values.kubeletDir | trim | clean }}
{{- /* One level above the shim's, since the driver keeps its fake hardware there, out of the shim's reach. */}}
{{- $stateDir := printf "%s/plugins/%s" $kubeletDir .Values.driverName }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "draplugin.metadata" $this }}
  annotations:
    # A driver is not Ready while its node offers no GPUs, which would keep the whole Application Progressing.
    argocd.argoproj.io/ignore-healthcheck: "true"
spec:
  {{- include "draplugin.rollout" $this | nindent 2 }}
  template:
    {{- include "draplugin.podMetadata" $this | nindent 4 }}
    spec:
      serviceAccountName: {{ include "draplugin.name" $this }}
      # The pod goes as soon as its drain is over, which is usually at once.
      terminationGracePeriodSeconds: {{ .Values.drainSeconds | int64 }}
      # So that the pause container reaps orphans, such as the NVML workers of a driver that has crashed.
      shareProcessNamespace: true
      enableServiceLinks: false
      {{- include "draplugin.scheduling" $this | nindent 6 }}
      containers:
        - name: driver
          {{- include "draplugin.image" $this | nindent 10 }}
          command:
            - sh
            - -c
            - |
              {{- .Files.Get "supervise.sh" | trim | nindent 14 }}
            - supervise
            - serve
          env:
            {{- include "draplugin.nodeEnv" $this | nindent 12 }}
            - {name: DRAPLUGIN_HOST_ROOT, value: /host}
            # A node that is itself a container, as in kind, shows a boot ID of its own there.
            - {name: DRAPLUGIN_BOOT_ID_FILE, value: /host/proc/sys/kernel/random/boot_id}
            - {name: DRAPLUGIN_DYNAMIC_MIG, value: {{ .Values.dynamicMig | default false | quote }}}
            - {name: DRAPLUGIN_CONSUMABLE_SHARES, value: {{ .Values.consumableShares | default "" | quote }}}
            - {name: DRAPLUGIN_EXCLUDE_GPUS, value: {{ .Values.excludeGpus | default list | join "," | quote }}}
            {{- range $key, $value := omit (.Values.health | default dict) "xids" }}
            - {name: DRAPLUGIN_{{ $key | snakecase | upper }}, value: {{ $value | quote }}}
            {{- end }}
            - {name: DRAPLUGIN_XIDS, value: "{{ range $xid, $grade := (.Values.health).xids }}{{ $xid }}={{ $grade | trim }},{{ end }}"}
            {{- if $fake }}
            - {name: DRAPLUGIN_FAKE_GPUS, value: {{ $fake | quote }}}
            - {name: DRAPLUGIN_FAKE_MODEL, value: {{ .Values.fakeGpus.model | default "h100" | quote }}}
            {{- else }}
            - {name: DRAPLUGIN_DRIVER_ROOT, value: {{ include "draplugin.literal" .Values.nvidiaDriverRoot }}}
            - {name: DRAPLUGIN_CDI_HOOK, value: {{ include "draplugin.literal" (.Values.cdiHook | default "auto") }}}
            {{- end }}
          {{- include "draplugin.portsAndProbes" $this | nindent 10 }}
          lifecycle:
            preStop:
              exec: {command: [draplugin, drain]}
          {{- with (.Values.driver).resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          volumeMounts:
            # For the kubelet's list of claims, which it replaces by renaming.
            - {name: kubelet, mountPath: {{ $kubeletDir | quote }}, readOnly: true, mountPropagation: HostToContainer}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubeletDir | quote }}}
            - {name: state, mountPath: {{ $stateDir | quote }}}
            - {name: cdi, mountPath: /cdi}
            # NVML looks here for nvidia-persistenced. The driver keeps a link to the node's socket in it.
            - {name: persistenced, mountPath: /run/nvidia-persistenced}
            {{- if $fake }}
            # To see whether a force-deleted pod still runs.
            - {name: host, mountPath: /host/proc, readOnly: true}
            {{- else }}
            # The whole host, since a mount of the driver root alone goes stale when a driver container restarts.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        - {name: kubelet, hostPath: {path: {{ $kubeletDir | quote }}, type: Directory}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $kubeletDir | quote }}, type: Directory}}
        - {name: state, hostPath: {path: {{ $stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: {{ .Values.cdiDir | trim | clean | quote }}, type: DirectoryOrCreate}}
        - {name: persistenced, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: host, hostPath: {path: {{ gt $fake 0 | ternary "/proc" "/" }}, type: Directory}}
