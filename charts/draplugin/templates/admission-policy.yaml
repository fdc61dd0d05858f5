{{- if (.Values.admissionPolicy).create }}
{{- range $part := include "draplugin.nodeParts" . | splitList " " }}
{{- $this := dict "root" $ "part" $part }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "draplugin.clusterMetadata" $this }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: is-the-{{ $part }}
      expression: request.userInfo.username == "system:serviceaccount:{{ $.Release.Namespace }}:{{ include "draplugin.name" $this }}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    # A slice's node and driver cannot be changed, so one side of an update is enough.
    - name: spec
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
  validations:
    - expression: variables.node != ""
      message: this token is not bound to a pod on a node, so it may not write ResourceSlices
    - expression: variables.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"this token may only write the ResourceSlices of node " + variables.node'
    - expression: variables.spec.driver == {{ $.Values.driverName | quote }}
      message: this token may only write the ResourceSlices of {{ $.Values.driverName }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "draplugin.clusterMetadata" $this }}
spec:
  policyName: {{ include "draplugin.clusterName" $this }}
  validationActions: [Deny]
{{- end }}
{{- end }}
