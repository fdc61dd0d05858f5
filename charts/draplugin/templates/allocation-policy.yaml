{{- /*
Our slices can have entries that are no GPU for a workload: padding, and the monitors of dynamic MIG. A DeviceClass
that selects only on the driver's name matches those too, and a taint stops neither every cluster nor every claim.
The scheduler shows this refusal on the pod, which stays Pending and holds nothing.
*/}}
{{- $hasOthers := include "draplugin.someNodeHas" (list $ "dynamic-mig" "true") }}
{{- range prepend (.Values.nodeGroups | default list) .Values }}
  {{- if not (has (.consumableShares | default "" | toString | trim | lower) (list "" "disabled")) }}{{ $hasOthers = true }}{{ end }}
{{- end }}
{{- if and (.Values.admissionPolicy).create $hasOthers }}
{{- $driver := dict "root" $ "part" "driver" }}
{{- $name := printf "%s.allocations" (include "draplugin.clusterName" $driver) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  {{- include "draplugin.labelsAndAnnotations" $driver | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
    - name: is-being-allocated
      expression: dyn(object).?status.?allocation.hasValue() && !dyn(oldObject).?status.?allocation.hasValue()
  validations:
    - expression: >-
        !dyn(object).status.allocation.?devices.?results.orValue([]).exists(r, r.driver == {{ .Values.driverName | quote }} &&
        (r.device.startsWith("padding-") || (r.device.endsWith("-monitor") && !r.?adminAccess.orValue(false))))
      message: >-
        the claim's DeviceClass matches an entry that is not a GPU: add the selector
        device.attributes['{{ .Values.driverName }}'].type == 'gpu' to the class or the request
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
