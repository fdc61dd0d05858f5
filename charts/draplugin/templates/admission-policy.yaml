{{- if (.Values.admissionPolicy).create }}
{{- range $part := include "draplugin.nodeParts" . | splitList " " }}
{{- $this := dict "root" $ "part" $part }}
{{- $setsTaint := and (eq $part "driver") (include "draplugin.someNodeHas" (list $ "evict" "true")) | empty | not }}
{{- $setsCondition := and (eq $part "driver") (include "draplugin.someNodeHas" (list $ "node-condition" "true")) | empty | not }}
{{- $setsLabels := and (eq $part "driver") ($.Values.nodeLabels).enabled }}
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
      # These are confined even while health.evict is off, so that no right ever comes before its limit.
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status, pods/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: is-the-{{ $part }}
      expression: >-
        request.userInfo.username == "system:serviceaccount:{{ $.Release.Namespace }}:{{ include "draplugin.name" $this }}"
        {{- if eq $part "shim" }} ||
        {{- /* The rule for the shim's rollouts is here since this policy outlives `helm uninstall`, and a rollback resets it. */}}
        ({{ include "draplugin.isDaemonSetController" $ }} &&
        request.operation == "DELETE" && request.namespace == {{ $.Release.Namespace | quote }} &&
        dyn(oldObject).spec.?serviceAccountName.orValue("") == {{ include "draplugin.name" $this | quote }})
        {{- end }}
  variables:
    - {name: isRollout, expression: '{{ include "draplugin.isDaemonSetController" $ }}'}
    {{- if eq $part "shim" }}
    {{- include "draplugin.rolloutVariables" (dict "root" $ "parts" (list "shim")) | nindent 4 }}
    {{- end }}
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - {name: kind, expression: request.resource.resource}
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
    # The node and driver of a slice or a pod cannot be changed, so one side of an update is enough.
    - name: spec
      expression: 'request.operation == "DELETE" ? variables.before.spec : variables.after.spec'
    - {name: taint, expression: '"{{ $.Values.driverName }}/evicting"'}
    {{- range $side := list "before" "after" }}
    - name: {{ $side }}Taints
      expression: variables.{{ $side }}.spec.?taints.orValue([])
    - name: {{ $side }}Conditions
      expression: variables.{{ $side }}.status.?conditions.orValue([])
    {{- range $field := list "labels" "annotations" }}
    - name: {{ $side }}{{ title $field }}
      expression: variables.{{ $side }}.metadata.?{{ $field }}.orValue({})
    {{- end }}
    {{- end }}
    # As in draplugin/driver/publish/labels.py.
    - name: gpuLabel
      expression: '"^nvidia[.]com/((gpu|mig-[0-9][a-z0-9.-]*)[.](product|count|memory|replicas|sharing-strategy|multiprocessors|slices[.](gi|ci)|engines[.](copy|decoder|encoder|jpeg|ofa))|gpu[.](family|machine|mode|clique|compute[.](major|minor))|cuda[.](driver[.](major|minor|rev)|runtime[.](major|minor)|driver-version[.](major|minor|revision|full)|runtime-version[.](major|minor|full))|mig[.](capable|strategy)|mps[.]capable|vgpu[.]present|gfd[.]timestamp)$"'
    # This annotation lists the labels that we have written.
    - {name: ours, expression: '"{{ $.Values.driverName }}/gpu-labels"'}
    - name: condition
      expression: 'variables.kind == "pods" ? "DisruptionTarget" : "GPUUnhealthy"'
  validations:
    {{- if eq $part "shim" }}
    - {expression: "!variables.isRollout || variables.isReplaceable", message: {{ include "draplugin.rolloutRefusal" $ | quote }}}
    {{- end }}
    - expression: variables.isRollout || variables.node != ""
      message: this token is not bound to a pod on a node, so it may not write ResourceSlices, pods or nodes
    - expression: variables.kind != "resourceslices" || variables.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"this token may only write the ResourceSlices of node " + variables.node'
    - expression: variables.kind != "resourceslices" || variables.spec.driver == {{ $.Values.driverName | quote }}
      message: this token may only write the ResourceSlices of {{ $.Values.driverName }}
    - expression: variables.isRollout || variables.kind != "pods" || variables.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"this token may only evict the pods of node " + variables.node'
    - expression: >-
        variables.kind == "resourceslices" || request.operation == "DELETE" ||
        (variables.afterConditions.filter(c, c.type != variables.condition) ==
        variables.beforeConditions.filter(c, c.type != variables.condition) &&
        variables.after.status.all(field, field == "conditions" || field in variables.before.status) &&
        variables.before.status.all(field, field == "conditions" || field in ["capacity", "allocatable"] ||
        (field in variables.after.status && variables.after.status[field] == variables.before.status[field])))
      message: this token may only set a pod's DisruptionTarget condition, and its node's GPUUnhealthy
    {{- range $field := list "capacity" "allocatable" }}
    - expression: >-
        variables.kind != "nodes" || !has(variables.before.status.{{ $field }}) ||
        (variables.after.status.{{ $field }}.all(name, name in variables.before.status.{{ $field }}) &&
        variables.before.status.{{ $field }}.all(name, name in variables.after.status.{{ $field }} ?
        variables.after.status.{{ $field }}[name] == variables.before.status.{{ $field }}[name] :
        name.startsWith("nvidia.com/") && variables.before.status.{{ $field }}[name] == "0"))
      message: of its node's {{ $field }}, this token may only remove what a device plugin has left at 0
    {{- end }}
    {{- if not $setsCondition }}
    - expression: variables.kind != "nodes" || variables.afterConditions.all(c, c in variables.beforeConditions)
      message: this token may only remove the condition GPUUnhealthy
    {{- end }}
    - expression: variables.kind != "nodes" || variables.after.metadata.name == variables.node
      messageExpression: '"this token may only change node " + variables.node'
    - expression: >-
        variables.kind != "nodes" ||
        (variables.afterTaints.all(t, t in variables.beforeTaints
        {{- if $setsTaint }} || (t.key == variables.taint && t.effect == "NoSchedule"){{ end }}) &&
        variables.beforeTaints.all(t, t in variables.afterTaints || t.key == variables.taint ||
        t.key.startsWith("{{ $.Values.driverName }}/draining-")) &&
        variables.after.spec.all(field, field == "taints" || field in variables.before.spec) &&
        variables.before.spec.all(field, field == "taints" ||
        (field in variables.after.spec && variables.after.spec[field] == variables.before.spec[field])))
      messageExpression: '"this token may only {{ if $setsTaint }}set and {{ end }}remove the taint " + variables.taint + ":NoSchedule"'
    - expression: >-
        variables.kind == "resourceslices" || request.operation == "DELETE" ||
        (["finalizers", "ownerReferences"] + (variables.kind == "nodes" ? [] : ["labels", "annotations"])).all(field,
        variables.after.metadata[?field] == variables.before.metadata[?field]) &&
        variables.beforeAnnotations.all(key, key == variables.ours || key in variables.afterAnnotations) &&
        variables.afterAnnotations.all(key, {{ if $setsLabels }}key == variables.ours || {{ end }}
        (key in variables.beforeAnnotations && variables.beforeAnnotations[key] == variables.afterAnnotations[key]))
      message: this token may not change the metadata of a pod or a node
    - expression: >-
        variables.kind != "nodes" ||
        (variables.afterLabels.all(key,
        (key in variables.beforeLabels && variables.beforeLabels[key] == variables.afterLabels[key])
        {{- if eq $part "driver" }} ||
        {{- /* As in draplugin/driver/remediation/monitors.py. */}}
        (key.matches("^nvidia[.]com/gpu[.]deploy[.]dcgm(-exporter)?(-dra)?$") && key in variables.beforeLabels &&
        [variables.beforeLabels[key], variables.afterLabels[key]].all(value, value in ["true", "paused-for-gpu-reset"]))
        {{- end }}
        {{- if $setsLabels }} || key.matches(variables.gpuLabel){{ end }}) &&
        variables.beforeLabels.all(key, key in variables.afterLabels || (key.matches(variables.gpuLabel) &&
        variables.ours in variables.beforeAnnotations && variables.beforeAnnotations[variables.ours].contains('"' + key + '"'))))
      message: this token may not change the metadata of a node, except to {{ if $setsLabels }}set its GPU labels and {{ end }}remove the labels that the driver has written
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "draplugin.clusterMetadata" $this }}
spec:
  policyName: {{ include "draplugin.clusterName" $this }}
  validationActions: [Deny]
{{- end }}
{{- end }}
