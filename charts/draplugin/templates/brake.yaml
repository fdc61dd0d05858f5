{{- if include "draplugin.hasBrake" . }}
{{- /* The fleet's brake. Nodes ask in Leases, and the retirer answers: see draplugin/cluster/brake.py. */}}
{{- $this := dict "root" $ "part" "brake" }}
{{- $name := include "draplugin.name" $this }}
{{- $prefix := include "draplugin.prefix" $ }}
{{- $namespace := .Release.Namespace }}
{{- $metadata := include "draplugin.metadata" $this | fromYaml }}
{{- $_ := set $metadata.metadata.labels "draplugin/brake" $name }}
# It has no data here, so that no upgrade releases the brake.
apiVersion: v1
kind: ConfigMap
{{ toYaml $metadata }}
{{- range $part := list "driver" "retirer" }}
{{- $metadata := include "draplugin.metadata" $this | fromYaml }}
{{- $_ := set $metadata.metadata "name" (print $name "-" $part) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ toYaml $metadata }}
rules:
  {{- if eq $part "driver" }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch, delete]}
  {{- else }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}], verbs: [list, watch, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ toYaml $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $part }}}
subjects:
  - {kind: ServiceAccount, name: {{ $prefix }}-{{ $part }}, namespace: {{ $namespace | quote }}}
{{- end }}
{{- if include "draplugin.someNodeHas" (list . "evict" "true") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "draplugin.clusterMetadata" $this }}
rules:
  # The retirer evicts a pod for a node once it has seen that the pod is on that node.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "draplugin.clusterMetadata" $this }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "draplugin.clusterName" $this }}}
subjects:
  - {kind: ServiceAccount, name: {{ $prefix }}-retirer, namespace: {{ $namespace | quote }}}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "draplugin.clusterMetadata" $this }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ $namespace | quote }}}}
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
  matchConditions:
    - name: is-the-driver
      expression: request.userInfo.username == "system:serviceaccount:{{ $namespace }}:{{ $prefix }}-driver"
  validations:
    - expression: >-
        (request.operation == "DELETE" ? oldObject : object).metadata.name ==
        "{{ $name }}-" + request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
      message: this token may only write its own node's request to the brake
    - expression: >-
        request.operation == "DELETE" || object.metadata.?annotations[?"draplugin/granted"].orValue("") ==
        (request.operation == "CREATE" ? "" : oldObject.metadata.?annotations[?"draplugin/granted"].orValue(""))
      message: this token may not answer for the brake
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "draplugin.clusterMetadata" $this }}
spec:
  policyName: {{ include "draplugin.clusterName" $this }}
  validationActions: [Deny]
{{- end }}
