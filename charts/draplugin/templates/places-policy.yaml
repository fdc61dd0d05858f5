{{- /* check-values.yaml refuses these changes before anything is applied. Argo CD and `helm template` cannot look. */}}
{{- if (.Values.admissionPolicy).create }}
{{- $driver := dict "root" $ "part" "driver" }}
{{- $name := printf "%s.places" (include "draplugin.clusterName" $driver) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  {{- include "draplugin.labelsAndAnnotations" $driver | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    resourceRules:
      - apiGroups: [apps]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [daemonsets]
        resourceNames: [{{ range list "driver" "shim" "mps" }}{{ include "draplugin.prefix" $ }}-{{ . }}, {{ end }}]
  matchConditions:
    - {name: works, expression: oldObject.status.numberReady > 0}
  validations:
    {{- range $value, $variable := dict "driverName" "DRIVER_NAME" "kubeletDir" "KUBELET_DIR" }}
    - expression: >-
        oldObject.spec.template.spec.containers[0].env.all(e,
        e.name != "DRAPLUGIN_{{ $variable }}" || e in object.spec.template.spec.containers[0].env)
      message: {{ $value }} cannot change while pods work with the old one. Uninstall, and install again
    {{- end }}
    - expression: >-
        oldObject.spec.template.spec.volumes.all(old, old.name != "cdi" ||
        object.spec.template.spec.volumes.exists(v, v.name == "cdi" && v.hostPath.path == old.hostPath.path))
      message: cdiDir cannot change while pods work with the old one. Uninstall, and install again
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  {{- include "draplugin.labelsAndAnnotations" $driver | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
