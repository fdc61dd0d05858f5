{{- if (.Values.networkPolicy).create }}
{{- $release := include "draplugin.selector" (dict "root" $ "part" "") | fromYaml }}
{{- /* The retirer needs it until its last moment, so it is kept and removed with that. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "draplugin.metadata" (dict "root" $ "part" (include "draplugin.hasRetirer" $ | empty | ternary "driver" "retirer")) }}
spec:
  podSelector:
    matchLabels: {{ omit $release "app.kubernetes.io/component" | toJson }}
  policyTypes: [Ingress, Egress]
  ingress:
    # After an uninstall, the retirer asks each shim whether its node still needs it.
    - from: [{podSelector: {matchLabels: {{ set $release "app.kubernetes.io/component" "retirer" | toJson }}}}]
      ports: [{protocol: TCP, port: 8081}]
    {{- with .Values.networkPolicy.topFrom }}
    # `draplugin top` asks each driver through the API server.
    - from: {{ toJson . }}
      ports: [{protocol: TCP, port: 8081}]
    {{- end }}
    {{- with include "draplugin.metricsPort" (dict "root" $) }}
    - ports: [{protocol: TCP, port: {{ . }}}]
      {{- with $.Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
  egress:
    - to: [{podSelector: {matchLabels: {{ set $release "app.kubernetes.io/component" "shim" | toJson }}}}]
      ports: [{protocol: TCP, port: 8081}]
    - ports:
        {{- range .Values.networkPolicy.apiServerPorts | default (list 443 6443) }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
        # Some clusters, such as AKS, give pods the API server by name.
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
{{- end }}
