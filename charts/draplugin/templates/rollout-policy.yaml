{{- if and (.Values.admissionPolicy).create .Values.shim.enabled }}
{{- /*
In a rollout the DaemonSet controller deletes a node's old pod as soon as that pod is not Ready, even if the new one can
never start. So a bad image tag and a reboot together would leave the node with nobody to answer the kubelet.
The first policy refuses that deletion until the retirer has set the pod's condition draplugin/Replaceable to True.
While that is False, it refuses to delete even a Ready pod (draplugin/ops/rollout.py).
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
      matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [driver, shim, mps]}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: is-the-daemonset-controller
      expression: request.userInfo.username == "system:serviceaccount:kube-system:daemon-set-controller"
  variables:
    - name: conditions
      expression: dyn(oldObject.status).?conditions.orValue([])
    - name: hasRun
      expression: >-
        dyn(oldObject.status).?containerStatuses.orValue([]).exists(c,
        has(c.state.running) || has(c.state.terminated) || has(c.lastState.terminated))
    # A mark carries the time at which the pod stopped being Ready, so it does not count the next time.
    - name: isReadyOrMarked
      expression: >-
        variables.conditions.exists(ready, ready.type == "Ready" && (ready.status == "True" ||
        variables.conditions.exists(mark, mark.type == "draplugin/Replaceable" &&
        mark.lastTransitionTime == ready.lastTransitionTime)))
    - name: isProtected
      expression: variables.conditions.exists(mark, mark.type == "draplugin/Replaceable" && mark.status == "False")
  validations:
    - expression: >-
        (variables.isReadyOrMarked && !variables.isProtected) || !variables.hasRun ||
        oldObject.status.phase in ["Failed", "Succeeded"]
      message: this pod may be the only one that works on its node, so it stays until its replacement is known to work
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
    # But for one, which takes a draining MPS pod out of its DaemonSet (draplugin/ops/mps_rollout.py).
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
