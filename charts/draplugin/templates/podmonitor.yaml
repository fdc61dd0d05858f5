{{- with include "draplugin.monitoringMetadata" (dict "root" $ "key" "podMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ . }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: draplugin
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  # The alerts and the dashboard rely on the labels job="draplugin", node and component.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
{{- end }}
