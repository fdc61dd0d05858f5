{{- if (.Values.deviceClass).create }}
{{- $driver := .Values.driverName }}
{{- $api := include "draplugin.resourceApi" . }}
{{- $dynamicMig := include "draplugin.someNodeHas" (list $ "dynamic-mig" "true") }}
{{- $migClass := eq $driver "gpu.nvidia.com" | ternary "mig.nvidia.com" (print "mig." $driver) }}

{{- /*
A server whose DRAExtendedResource gate is off drops extendedResourceName. Helm does not mind, but Argo CD would stay
OutOfSync. Servers from before v1 do not know the field.
*/}}
{{- $hasGate := or .Values.deviceClass.extendedResourceGate (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version) }}
{{- $wanted := include "draplugin.resourceName" . }}
{{- $takesNames := and (eq $api "resource.k8s.io/v1") (or $hasGate (not (include "draplugin.isArgoCd" .))) }}
{{- $resource := and $takesNames $wanted }}
{{- $isFake := not (include "draplugin.someNodeHasRealGpus" .) }}
{{- $sharedQuota := and $wanted .Values.deviceClass.sharedQuota }}
{{- if and $sharedQuota (not $hasGate) }}
  {{- fail "deviceClass.sharedQuota needs Kubernetes 1.36, or deviceClass.extendedResourceGate" }}
{{- end }}

{{- /*
A kubelet whose gate is off starts a pod that asks for an extended resource with no GPU. So a class that has one is
"narrowed" to the other nodes, while ordinary claims need a class that is not.
The scheduler forgets a name when any class loses it, so the class that has it comes after the one that may lose it.
*/}}
{{- $whole := dict "name" $driver "type" "gpu" }}
{{- $extended := dict "name" (print "extended." $driver) "type" "gpu" "narrowed" true "idle" (or $sharedQuota (not $resource)) }}
{{- $classes := $sharedQuota | empty | ternary (list $whole $extended) (list $extended $whole) }}
{{- $_ := merge (last $classes) (dict "resource" $resource "wanted" $wanted "narrowed" true) }}
{{- if not $wanted }}
{{- $classes = list $whole }}
{{- end }}
{{- $classes = append $classes (dict "name" $migClass "type" "mig") }}
{{- if $dynamicMig }}
{{- $classes = append $classes (dict "name" (print "monitor." $driver) "type" "monitor") }}
{{- end }}
{{- /* Under nvidia.com, the profiles' names go with nvidia.com/gpu, unless this is the usual driver for real GPUs. */}}
{{- $domain := dir ($wanted | default "") }}
{{- $mayName := or (ne $domain "nvidia.com") (eq $wanted "nvidia.com/gpu") (and (eq $driver "gpu.nvidia.com") (not $isFake)) }}
{{- if and $takesNames (.Values.deviceClass.extendedResourceName | default "" | trim) (or $hasGate $dynamicMig) }}
{{- range $profile := .Values.deviceClass.migProfiles }}
{{- /* As NVIDIA's device plugin spells it. */}}
{{- $spelled := replace "+" "." $profile }}
{{- $class := dict "name" (print $spelled "." $migClass) "type" "mig" "profile" $profile }}
{{- /* Where the gate may be off on every kubelet, a narrowed class would serve nobody. */}}
{{- if and $resource $hasGate $mayName }}
{{- $name := printf "%s/mig-%s" $domain $spelled }}
{{- $_ := merge $class (dict "resource" $name "wanted" $name "narrowed" true) }}
{{- end }}
{{- $classes = append $classes $class }}
{{- end }}
{{- end }}

{{- range $classes }}
{{- $annotations := dict "draplugin/extended-resource-name" (.wanted | default "") }}
{{- if $isFake }}
  {{- $_ := set $annotations "draplugin/fake-gpus" "true" }}
{{- end }}
{{- /* The same order for Argo CD, and before the DaemonSets, whose wave ends only once every pod is ready. */}}
{{- $_ := set $annotations "argocd.argoproj.io/sync-wave" (.resource | empty | ternary "-2" "-1") }}
---
apiVersion: {{ $api }}
kind: DeviceClass
metadata:
  name: {{ .name | quote }}
  {{- include "draplugin.labelsAndAnnotations" (dict "root" $ "part" "driver" "annotations" $annotations) | nindent 2 }}
spec:
  selectors:
    - cel:
        expression: device.driver == '{{ $driver }}' && device.attributes['{{ $driver }}'].type == '{{ .type }}'
          {{- with .profile }} && device.attributes['{{ $driver }}'].profile == '{{ . }}'{{ end }}
    {{- if .narrowed }}
    - cel:
        expression: "!has(device.attributes['{{ $driver }}'].noExtendedResources)"
    {{- end }}
    {{- if .idle }}
    # With no resource name, this class would only be a way round a quota.
    - cel: {expression: "false"}
    {{- end }}
  {{- with .resource }}
  extendedResourceName: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}
