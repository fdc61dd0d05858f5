{{/*
The extended resource that the release's classes serve, or nothing. Kubernetes gives a name to the newest class that has
it, for the whole cluster, and to no class once that one is deleted (kubernetes#141103). So it is never taken unasked.
*/}}
{{- define "draplugin.resourceName" -}}
{{- $asked := .Values.deviceClass.extendedResourceName | default "" | trim }}
{{- $isAuto := eq (lower $asked) "auto" }}
{{- $name := $isAuto | ternary (eq .Values.driverName "gpu.nvidia.com" | ternary "nvidia.com/gpu" "") $asked }}
{{- $isFake := not (include "draplugin.someNodeHasRealGpus" .) }}

{{- $isOurs := false }}
{{- $rival := "" }}
{{- if and $name (.Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass") }}
  {{- range (lookup "resource.k8s.io/v1" "DeviceClass" "" "").items }}
    {{- if ne (.spec.extendedResourceName | default "") $name }}
    {{- else if has .metadata.name (list $.Values.driverName (print "extended." $.Values.driverName)) }}
      {{- $isOurs = true }}
    {{- else if not (hasKey (.metadata.annotations | default dict) "draplugin/fake-gpus") }}
      {{- $rival = print "DeviceClass " .metadata.name }}
    {{- end }}
  {{- end }}
  {{- if $isFake }}
    {{- range (lookup "v1" "Node" "" "").items }}
      {{- if ne (get (.status.allocatable | default dict) $name | default "0") "0" }}
        {{- $rival = print "a device plugin on " .metadata.name }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if and $isFake $rival (not $isAuto) }}
  {{- fail (printf "fake GPUs may not take %s from %s: set deviceClass.extendedResourceName to auto or to another name" $name $rival) }}
{{- else if and $isAuto $isFake (or $rival (include "draplugin.isArgoCd" .)) }}
{{- else if and $isAuto $rival (not $isOurs) }}
{{- else }}
  {{- $name }}
{{- end }}
{{- end -}}

{{/* Argo CD shows by knowing the server's kinds, which `helm template` does not, while it cannot look objects up. */}}
{{- define "draplugin.isArgoCd" -}}
{{- if and (.Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass") (not (lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "cluster-admin")) }}yes{{ end }}
{{- end -}}
