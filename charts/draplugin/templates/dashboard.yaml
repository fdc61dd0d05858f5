{{- with include "draplugin.monitoringMetadata" (dict "root" $ "key" "dashboard") }}
apiVersion: v1
kind: ConfigMap
{{ . }}
data:
  draplugin.json: |
    {{- $.Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
