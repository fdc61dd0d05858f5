{{- if (.Values.deviceClass).create }}
{{- $driver := .Values.driverName }}
{{- $api := include "draplugin.resourceApi" . }}
{{- $dynamicMig := include "draplugin.someNodeHas" (list $ "dynamic-mig" "true") }}
{{- $migClass := eq $driver "gpu.nvidia.com" | ternary "mig.nvidia.com" (print "mig." $driver) }}

{{- /*
A server whose DRAExtendedResource gate is off drops extendedResourceName. Helm does not mind, but Argo CD would stay
OutOfSync. Argo CD shows by knowing the server's kinds, which `helm template` does not, while it cannot look objects up.
*/}}
{{- $hasGate := or .Values.deviceClass.extendedResourceGate (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version) }}
{{- $knowsServer := .Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass" }}
{{- $isArgo := and $knowsServer (not (lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "cluster-admin")) }}
{{- /* Servers from before v1 do not know the field. */}}
{{- $resource := and (eq $api "resource.k8s.io/v1") (or $hasGate (not $isArgo)) .Values.deviceClass.extendedResourceName }}

{{- $classes := list (dict "name" $driver "type" "gpu" "resource" $resource) (dict "name" $migClass "type" "mig") }}
{{- if $dynamicMig }}
{{- $classes = append $classes (dict "name" (print "monitor." $driver) "type" "monitor") }}
{{- end }}
{{- if and $resource (or $hasGate $dynamicMig) }}
{{- range $profile := .Values.deviceClass.migProfiles }}
{{- /* As NVIDIA's device plugin spells it. */}}
{{- $spelled := replace "+" "." $profile }}
{{- $itsResource := printf "%s/mig-%s" (dir $resource) $spelled }}
{{- $classes = append $classes (dict "name" (print $spelled "." $migClass) "type" "mig" "profile" $profile "resource" $itsResource) }}
{{- end }}
{{- end }}

{{- range $classes }}
---
apiVersion: {{ $api }}
kind: DeviceClass
metadata:
  name: {{ .name | quote }}
  {{- include "draplugin.labelsAndAnnotations" (dict "root" $ "part" "driver") | nindent 2 }}
spec:
  selectors:
    - cel:
        expression: device.driver == '{{ $driver }}' && device.attributes['{{ $driver }}'].type == '{{ .type }}'
          {{- with .profile }} && device.attributes['{{ $driver }}'].profile == '{{ . }}'{{ end }}
  {{- with .resource }}
  extendedResourceName: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}
