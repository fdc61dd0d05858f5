{{- if and (.Values.admissionPolicy).create .Values.shim.enabled }}
{{- /*
The first policy applies the rule in _rollout.tpl to the driver and the MPS pod. The shim's is in admission-policy.yaml.
The second confines the retirer's right to mark pods. All of this goes with `helm uninstall`.
*/}}
{{- $driver := dict "root" $ "part" "driver" }}
{{- $prefix := include "draplugin.prefix" $ }}
{{- $name := printf "%s.rollout" (include "draplugin.clusterName" $driver) }}
{{- $labels := include "draplugin.labelsAndAnnotations" $driver }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  {{- $labels | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    objectSelector:
      matchLabels: {app.kubernetes.io/name: draplugin, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
      matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [driver, mps]}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: is-the-daemonset-controller
      expression: {{ include "draplugin.isDaemonSetController" . }}
  variables:
    {{- include "draplugin.rolloutVariables" (dict "root" $ "parts" (list "driver" "mps")) | nindent 4 }}
  validations:
    - {expression: variables.isReplaceable, message: {{ include "draplugin.rolloutRefusal" . | quote }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  {{- $labels | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-marks
  {{- $labels | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: is-the-retirer
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $prefix }}-retirer"
  validations:
    - expression: oldObject.spec.?serviceAccountName.orValue("") in ["{{ $prefix }}-driver", "{{ $prefix }}-shim"]
      message: this token may only write the status of its release's driver and shim pods
    # But for one, which takes a draining MPS pod out of its DaemonSet (draplugin/retirer/rollout.py).
    - expression: >-
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        (object.metadata.?labels == oldObject.metadata.?labels ||
        (has(oldObject.metadata.deletionTimestamp) && size(object.metadata.labels) == size(oldObject.metadata.labels) &&
        oldObject.metadata.labels.all(key, object.metadata.labels[key] == oldObject.metadata.labels[key] ||
        [key, oldObject.metadata.labels[key], object.metadata.labels[key]] ==
        ["app.kubernetes.io/component", "mps", "mps-draining"])))
      message: this token may not change labels or annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-marks
  {{- $labels | nindent 2 }}
spec:
  policyName: {{ $name }}-marks
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $prefix }}-rollout
  namespace: {{ .Release.Namespace | quote }}
  {{- $labels | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $prefix }}-rollout
  namespace: {{ .Release.Namespace | quote }}
  {{- $labels | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $prefix }}-rollout}
subjects:
  - {kind: ServiceAccount, name: {{ $prefix }}-retirer, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
