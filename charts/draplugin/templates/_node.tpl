{{/*
What the DaemonSets in driver.yaml, shim.yaml and mps.yaml have in common. Nothing here gives a pod a privilege or a mount.
Each takes (dict "root" $ "part" "driver") or the same with another part.
*/}}

{{/* The new pod starts before the old one goes, so that a node is never without one. */}}
{{- define "draplugin.rollout" -}}
selector:
  matchLabels:
    {{- include "draplugin.selector" . | nindent 4 }}
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: {{ .root.Values.maxSurge }}, maxUnavailable: 0}
{{- end -}}

{{/* By this the rollout policy tells a pod of this revision from one that is being replaced. */}}
{{- define "draplugin.templateDigest" -}}
{{- $file := printf "%s/%s.yaml" .root.Template.BasePath .part -}}
{{- $daemonSet := include $file (set (omit .root "") "IsDigesting" true) | fromYaml -}}
{{ ($daemonSet.spec).template | toJson | sha256sum | trunc 16 }}
{{- end -}}

{{- define "draplugin.podMetadata" -}}
{{- /* Stay while an autoscaler empties the node, and do not keep it from doing so. */ -}}
{{- $annotations := dict "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "false" -}}
{{- if not .root.IsDigesting }}
  {{- $_ := set $annotations "draplugin/template" (include "draplugin.templateDigest" .) }}
{{- end -}}
metadata:
  {{- include "draplugin.podLabelsAndAnnotations" (dict "root" .root "part" .part "annotations" $annotations) | nindent 2 }}
{{- end -}}

{{- define "draplugin.scheduling" -}}
{{- $values := .root.Values -}}
{{- with $values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- range $key := list "imagePullSecrets" "tolerations" "affinity" }}
{{- with get $values $key }}
{{ $key }}:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- $own := eq .part "driver" | ternary (($values.driver).nodeSelector | default dict) (dict) }}
nodeSelector:
  {{- merge (dict) $own ($values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 2 }}
{{- if not (or $values.affinity $values.nodeSelector (($values.fakeGpus).count | default 0 | int)) }}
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
        {{- range $values.nodeGroups }}
        {{- if (.fakeGpus).count }}
        - matchExpressions:
            {{- range $key, $value := .nodeSelector }}
            - {key: {{ $key | quote }}, operator: In, values: [{{ $value | quote }}]}
            {{- end }}
        {{- end }}
        {{- end }}
{{- end }}
{{- end -}}

{{/* Empty if metrics are off. */}}
{{- define "draplugin.metricsPort" -}}
{{ and (.root.Values.metrics).enabled ((.root.Values.metrics).port | default 9401) | default "" }}
{{- end -}}

{{- define "draplugin.nodeEnv" -}}
{{- $values := .root.Values -}}
- name: DRAPLUGIN_NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
- name: DRAPLUGIN_POD_UID
  valueFrom: {fieldRef: {fieldPath: metadata.uid}}
- {name: DRAPLUGIN_DRIVER_NAME, value: {{ $values.driverName | quote }}}
- {name: DRAPLUGIN_KUBELET_DIR, value: {{ include "draplugin.literal" ($values.kubeletDir | trim | clean) }}}
- {name: DRAPLUGIN_SUPERVISED, value: "true"}
- {name: DRAPLUGIN_CDI_DIR, value: /cdi}
- {name: DRAPLUGIN_PROBE_PORT, value: "8081"}
- {name: DRAPLUGIN_METRICS_PORT, value: {{ include "draplugin.metricsPort" . | quote }}}
{{ include "draplugin.logEnv" .root }}
{{- end -}}

{{/* Empty unless some node gets the image's hook. */}}
{{- define "draplugin.hookDir" -}}
{{- if and (include "draplugin.someNodeHasRealGpus" .) (eq (.Values.cdiHook | default "auto" | trim | lower) "auto") -}}
{{ .Values.hookDir | default "/var/lib/draplugin" | trim | clean }}
{{- end -}}
{{- end -}}

{{- define "draplugin.hookEnv" -}}
{{- with include "draplugin.hookDir" . }}
- {name: DRAPLUGIN_HOOK_DIR, value: {{ include "draplugin.literal" (print . "/" $.Values.driverName) }}}
{{- end }}
{{- end -}}

{{- define "draplugin.logEnv" -}}
- {name: DRAPLUGIN_LOG_FORMAT, value: {{ .Values.logFormat | default "text" | quote }}}
- {name: DRAPLUGIN_LOG_LEVEL, value: {{ .Values.logLevel | default "info" | quote }}}
{{- end -}}

{{/* For the pods that change GPUs. */}}
{{- define "draplugin.hostEnv" -}}
- {name: DRAPLUGIN_HOST_ROOT, value: /host}
{{- /* A node that is itself a container, as in kind, shows a boot ID of its own there. */}}
- {name: DRAPLUGIN_BOOT_ID_FILE, value: /host/proc/sys/kernel/random/boot_id}
{{- if include "draplugin.someNodeHasRealGpus" . }}
- {name: DRAPLUGIN_DRIVER_ROOT, value: {{ include "draplugin.literal" .Values.nvidiaDriverRoot }}}
{{- end }}
{{- end -}}

{{- define "draplugin.portsAndProbes" -}}
ports:
  - {name: probes, containerPort: 8081}
  {{- with include "draplugin.metricsPort" . }}
  - {name: metrics, containerPort: {{ . }}}
  {{- end }}
# Without a grace period of its own, a failed probe would wait out the pod's, which is a year, before the restart.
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
{{- end -}}

{{/* Takes one of these pods, or its template, and gives the values that it was made with, as YAML. */}}
{{- define "draplugin.placesOf" -}}
{{- range (first .spec.containers).env }}
{{- if eq .name "DRAPLUGIN_DRIVER_NAME" }}
driverName: {{ .value | quote }}
{{- end }}
{{- end }}
{{- range .spec.volumes }}
{{- if has .name (list "kubelet" "cdi") }}
{{ .name }}Dir: {{ .hostPath.path | quote }}
{{- end }}
{{- end }}
{{- end -}}
