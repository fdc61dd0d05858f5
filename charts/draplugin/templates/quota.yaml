{{- if and (.Values.priorityQuota).create (hasPrefix "system-" (.Values.priorityClassName | default "")) }}
{{- /* One quota covers all our pods, so it belongs to the DaemonSet that stays longest. */}}
apiVersion: v1
kind: ResourceQuota
{{ include "draplugin.metadata" (dict "root" $ "part" (.Values.shim.enabled | ternary "shim" "driver")) }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName | quote }}]}
{{- end }}
