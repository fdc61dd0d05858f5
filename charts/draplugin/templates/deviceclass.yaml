{{- if (.Values.deviceClass).create }}
apiVersion: {{ include "draplugin.resourceApi" . }}
kind: DeviceClass
metadata:
  name: {{ .Values.driverName | quote }}
  {{- include "draplugin.labelsAndAnnotations" (dict "root" $ "part" "driver") | nindent 2 }}
spec:
  selectors:
    - cel:
        expression: device.driver == '{{ .Values.driverName }}' && device.attributes['{{ .Values.driverName }}'].type == 'gpu'
{{- end }}
