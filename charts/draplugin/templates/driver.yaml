{{- /* The driver: the privileged pod on each GPU node. What it has in common with the shim is in _node.tpl. */}}
{{- define "draplugin.driverEnv" -}}
{{ include "draplugin.nodeEnv" (dict "root" . "part" "driver") }}
{{ include "draplugin.hostEnv" . }}
{{- if include "draplugin.someNodeHasRealGpus" . }}
- {name: DRAPLUGIN_CDI_HOOK, value: {{ include "draplugin.literal" (.Values.cdiHook | default "auto") }}}
{{- include "draplugin.hookEnv" . }}
{{- end }}
- {name: DRAPLUGIN_DEVICE_PLUGINS_DIR, value: /device-plugins}
- {name: DRAPLUGIN_DEVICE_METADATA, value: {{ ne (toString .Values.deviceMetadata) "false" | quote }}}
{{- if (.Values.nodeLabels).enabled }}
- {name: DRAPLUGIN_NODE_LABELS, value: "true"}
- {name: DRAPLUGIN_MIG_STRATEGY, value: {{ .Values.nodeLabels.migStrategy | default "single" | quote }}}
- {name: DRAPLUGIN_SHARES_RENAMED, value: {{ (.Values.deviceClass).extendedResourceName | default "" | trim | hasSuffix ".shared" | quote }}}
{{- end }}
{{- range $kind, $value := .Values.gpuDirect }}
{{- if $value }}
- {name: DRAPLUGIN_{{ upper $kind }}, value: {{ $value | quote }}}
{{- end }}
{{- end }}
{{- if include "draplugin.hasBrake" . }}
- {name: DRAPLUGIN_BRAKE, value: {{ print .Release.Namespace "/" (include "draplugin.name" (dict "root" . "part" "brake")) | quote }}}
{{- end }}
{{- $flags := include "draplugin.groupFlags" .Values | fromYaml }}
{{- /* To `doctor`, any value of this variable means fake GPUs. */}}
{{- range $flag, $value := (.Values.fakeGpus).count | empty | ternary (omit $flags "fake-gpus") $flags }}
- {name: DRAPLUGIN_{{ $flag | replace "-" "_" | upper }}, value: {{ $value | quote }}}
{{- end }}
{{- if .Values.nodeGroups }}
- {name: DRAPLUGIN_NODE_GROUPS, value: {{ include "draplugin.nodeGroups" . | quote }}}
{{- end }}
{{- end }}

{{- $this := dict "root" . "part" "driver" }}
{{- $fake := not (include "draplugin.someNodeHasRealGpus" .) }}
{{- $hookDir := include "draplugin.hookDir" . }}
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
          {{- with .Values.extraArgs }}
          args:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            {{- $env := include "draplugin.driverEnv" . }}
            {{- $env | nindent 12 }}
            {{- range .Values.extraEnv }}
            {{- if regexMatch (printf "name: %s\\b" (regexQuoteMeta .name)) $env }}
              {{- fail (printf "extraEnv may not set %s, which the chart sets from its values" .name) }}
            {{- end }}
            - {{ toJson . }}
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
            # To see what a device plugin has handed out, and to hold its place once it has left.
            - {name: device-plugins, mountPath: /device-plugins}
            # NVML looks here for NVIDIA's daemons. The driver keeps a link to the node's socket in each.
            - {name: persistenced, mountPath: /run/nvidia-persistenced}
            - {name: fabric-manager, mountPath: /run/nvidia-fabricmanager}
            {{- if $fake }}
            # To see whether a force-deleted pod still runs.
            - {name: host, mountPath: /host/proc, readOnly: true}
            {{- else }}
            # The whole host, since a mount of the driver root alone goes stale when a driver container restarts.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # A pod with hostUsers: false needs its device nodes on the host, and a hook that any user can reach.
            - {name: host-dev, mountPath: /host/dev}
            {{- if $hookDir }}
            - {name: cdi-hook, mountPath: {{ $hookDir | quote }}}
            {{- end }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: kubelet, hostPath: {path: {{ $kubeletDir | quote }}, type: Directory}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $kubeletDir | quote }}, type: Directory}}
        - {name: state, hostPath: {path: {{ $stateDir | quote }}, type: DirectoryOrCreate}}
        # The kubelet has it here, whatever its --root-dir is.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: cdi, hostPath: {path: {{ .Values.cdiDir | trim | clean | quote }}, type: DirectoryOrCreate}}
        - {name: persistenced, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: fabric-manager, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: host, hostPath: {path: {{ $fake | ternary "/proc" "/" }}, type: Directory}}
        {{- if not $fake }}
        - {name: host-dev, hostPath: {path: /dev, type: Directory}}
        {{- end }}
        {{- if $hookDir }}
        # With no type it is the runtime that makes it, which works also where the kubelet runs in a container.
        - {name: cdi-hook, hostPath: {path: {{ $hookDir | quote }}}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
