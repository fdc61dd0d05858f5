{{- with include "draplugin.monitoringMetadata" (dict "root" $ "key" "alerts") }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ . }}
spec:
  {{- $.Files.Get "monitoring/alerts.yaml" | trim | nindent 2 }}
{{- end }}
