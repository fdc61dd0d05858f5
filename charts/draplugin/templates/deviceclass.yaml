{{- if (.Values.deviceClass).create }}
{{- $driver := .Values.driverName }}
{{- $api := include "draplugin.resourceApi" . }}
{{- $classes := dict "gpu" $driver "mig" (eq $driver "gpu.nvidia.com" | ternary "mig.nvidia.com" (print "mig." $driver)) }}
{{- if .Values.dynamicMig }}
{{- $_ := set $classes "monitor" (print "monitor." $driver) }}
{{- end }}
{{- range $type, $name := $classes }}
---
apiVersion: {{ $api }}
kind: DeviceClass
metadata:
  name: {{ $name | quote }}
  {{- include "draplugin.labelsAndAnnotations" (dict "root" $ "part" "driver") | nindent 2 }}
spec:
  selectors:
    - cel:
        expression: device.driver == '{{ $driver }}' && device.attributes['{{ $driver }}'].type == '{{ $type }}'
  {{- /* Servers from before v1 do not know the field. */}}
  {{- with and (eq $type "gpu") (eq $api "resource.k8s.io/v1") $.Values.deviceClass.extendedResourceName }}
  extendedResourceName: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}
