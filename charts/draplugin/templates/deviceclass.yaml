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
{{- $resource := and (eq $api "resource.k8s.io/v1") (or $hasGate (not (include "draplugin.isArgoCd" .))) $wanted }}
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
{{- $extended := dict "name" (print "extended." $driver) "type" "gpu" "narrowed" true }}
{{- $classes := $sharedQuota | empty | ternary (list $whole $extended) (list $extended $whole) }}
{{- $_ := merge (last $classes) (dict "resource" $resource "wanted" $wanted "narrowed" true) }}
{{- if not $wanted }}
{{- $classes = list $whole }}
{{- end }}
{{- $classes = append $classes (dict "name" $migClass "type" "mig") }}
{{- if $dynamicMig }}
{{- $classes = append $classes (dict "name" (print "monitor." $driver) "type" "monitor") }}
{{- end }}
{{- if and $resource (or $hasGate $dynamicMig) }}
{{- range $profile := .Values.deviceClass.migProfiles }}
{{- /* As NVIDIA's device plugin spells it. */}}
{{- $spelled := replace "+" "." $profile }}
{{- $name := printf "%s/mig-%s" (dir $resource) $spelled }}
{{- /* With the gate off everywhere, these serve only claims, which any kubelet prepares. */}}
{{- $classes = append $classes (dict "name" (print $spelled "." $migClass) "type" "mig" "profile" $profile "resource" $name "wanted" $name "narrowed" $hasGate) }}
{{- end }}
{{- end }}

{{- range $classes }}
{{- $annotations := dict "draplugin/extended-resource-name" (.wanted | default "") }}
{{- if not (include "draplugin.someNodeHasRealGpus" $) }}
  {{- $_ := set $annotations "draplugin/fake-gpus" "true" }}
{{- end }}
{{- if .resource }}
  {{- $_ := set $annotations "argocd.argoproj.io/sync-wave" "1" }}
{{- end }}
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
  {{- with .resource }}
  extendedResourceName: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}
