{{- if (.Values.admissionPolicy).create }}
{{- $driver := dict "root" $ "part" "driver" }}
{{- $name := printf "%s.status" (include "draplugin.clusterName" $driver) }}
{{- /* The right to write a status would otherwise let one node reallocate any claim. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  {{- include "draplugin.labelsAndAnnotations" $driver | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "draplugin.name" $driver }}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - {name: before, expression: dyn(oldObject.status)}
    - {name: after, expression: dyn(object.status)}
  validations:
    - expression: >-
        (variables.after.?allocation == variables.before.?allocation &&
        variables.after.?reservedFor == variables.before.?reservedFor)
      message: this token may not change what a claim is allocated, or for whom
    - expression: >-
        variables.after.?devices.orValue([]).filter(d, d.driver != "{{ .Values.driverName }}" || d.pool != variables.node) ==
        variables.before.?devices.orValue([]).filter(d, d.driver != "{{ .Values.driverName }}" || d.pool != variables.node)
      message: this token may only write the status of its own node's devices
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
