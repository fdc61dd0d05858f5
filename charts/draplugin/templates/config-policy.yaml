{{- /*
Finds the mistakes in an opaque config when it is applied. The driver would find them only at the prepare, when the
claim already holds a GPU. These are the rules of draplugin/driver/prepare/config.py and mps_config.py.
*/}}
{{- $action := (.Values.admissionPolicy).configMistakes | default "warn" | trim | lower }}
{{- if and (.Values.admissionPolicy).create (ne $action "ignore") }}
{{- $driver := dict "root" $ "part" "driver" }}
{{- $name := printf "%s.configs" (include "draplugin.clusterName" $driver) }}
{{- $migClass := eq .Values.driverName "gpu.nvidia.com" | ternary "mig.nvidia.com" (print "mig." .Values.driverName) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  {{- include "draplugin.labelsAndAnnotations" $driver | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    # The spec of a claim or a template cannot change, so nothing here can block a deletion or a status update.
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [resourceclaims, resourceclaimtemplates]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [deviceclasses]}
  matchConditions:
    - name: has-new-configs
      expression: oldObject == null || dyn(oldObject).spec.?config != dyn(object).spec.?config
  variables:
    - {name: spec, expression: 'dyn(object).spec.?spec.orValue(dyn(object).spec)'}
    - {name: devices, expression: 'variables.spec.?devices.orValue(variables.spec)'}
    - name: entries
      expression: variables.devices.?config.orValue([]).filter(c, c.?opaque.?driver.orValue("") == {{ .Values.driverName | quote }})

    # Each level of the configs, first as it was given and then only where it is an object. Null counts as absent.
    - {name: givenConfigs, expression: 'variables.entries.map(c, c.opaque.?parameters.orValue(null))'}
    - {name: configs, expression: 'variables.givenConfigs.filter(c, type(c) == map)'}
    {{- $levels := list (list "configs" "sharing") (list "sharing" "timeSlicingConfig") (list "sharing" "mpsConfig") (list "mpsConfig" "defaultPerDevicePinnedMemoryLimit") }}
    {{- range $levels }}
    - name: given{{ last . | title }}
      expression: variables.{{ first . }}.map(c, c.?{{ last . }}.orValue(null)).filter(c, c != null)
    - {name: {{ last . }}, expression: 'variables.given{{ last . | title }}.filter(c, type(c) == map)'}
    {{- end }}

    # Each of the rest is a list of mistakes.
    - name: shapes
      expression: >-
        variables.givenConfigs.filter(c, type(c) != map).map(c, "parameters must be an object")
        {{- range $levels }} +
        variables.given{{ last . | title }}.filter(c, type(c) != map).map(c, "{{ last . }} must be an object")
        {{- end }}
    {{- $fields := dict "configs" (list "apiVersion" "kind" "sharing") "sharing" (list "strategy" "timeSlicingConfig" "mpsConfig") "timeSlicingConfig" (list "interval") "mpsConfig" (list "defaultActiveThreadPercentage" "defaultPinnedDeviceMemoryLimit" "defaultPerDevicePinnedMemoryLimit" "multiUser") }}
    - name: unknownFields
      expression: >-
        {{- range $level, $allowed := $fields }}
        variables.{{ $level }}.map(c, c.filter(field, !(field in {{ toJson $allowed }}))).filter(found, size(found) > 0)
        .map(found, "the field " + found[0] + " is unknown; allowed there: {{ join ", " $allowed }}") +
        {{- end }}
        variables.configs.filter(c, c.?kind.orValue("") == "MigDeviceConfig" && type(c.?sharing.orValue(null)) == map &&
        "timeSlicingConfig" in c.sharing).map(c, "a MigDeviceConfig has no timeSlicingConfig")
    - name: choices
      expression: >-
        variables.configs.filter(c, !(c.?kind.orValue("") in ["GpuConfig", "MigDeviceConfig"]))
        .map(c, "kind must be GpuConfig or MigDeviceConfig, since no other is supported") +
        variables.configs.filter(c, c.?apiVersion.orValue("") != "resource.nvidia.com/v1beta1")
        .map(c, "apiVersion must be resource.nvidia.com/v1beta1") +
        variables.sharing.filter(c, !(c.?strategy.orValue("") in ["TimeSlicing", "MPS"]))
        .map(c, "sharing.strategy must be TimeSlicing or MPS") +
        variables.sharing.filter(c, c.?strategy.orValue("") == "TimeSlicing" && c.?mpsConfig.orValue(null) != null)
        .map(c, "mpsConfig does not go with the strategy TimeSlicing") +
        variables.sharing.filter(c, c.?strategy.orValue("") == "MPS" && c.?timeSlicingConfig.orValue(null) != null)
        .map(c, "timeSlicingConfig does not go with the strategy MPS") +
        {{- if not (include "draplugin.someNodeHas" (list $ "mps" "true")) }}
        variables.sharing.filter(c, c.?strategy.orValue("") == "MPS")
        .map(c, "the strategy MPS needs the chart value mps.enabled") +
        {{- end }}
        variables.timeSlicingConfig.map(c, c.?interval.orValue(null))
        .filter(v, v != null && !(v in ["Default", "Short", "Medium", "Long"]))
        .map(v, "interval must be Default, Short, Medium or Long")
    - name: memoryLimits
      expression: >-
        variables.mpsConfig.map(c, c.?defaultPinnedDeviceMemoryLimit.orValue(null)).filter(v, v != null).map(v, [v]) +
        variables.defaultPerDevicePinnedMemoryLimit.map(c, c.map(key, c[key]))
    - name: mps
      expression: >-
        variables.mpsConfig.map(c, c.?defaultActiveThreadPercentage.orValue(null))
        .filter(v, v != null && !(type(v) == int && v >= 0 && v <= 100))
        .map(v, "defaultActiveThreadPercentage must be a whole number from 0 to 100") +
        variables.mpsConfig.map(c, c.?multiUser.orValue(null)).filter(v, v != null && type(v) != bool)
        .map(v, "multiUser must be true or false") +
        variables.defaultPerDevicePinnedMemoryLimit
        .filter(c, !c.all(key, key.matches("^([0-9]{1,3}|(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})$")))
        .map(c, "each key of defaultPerDevicePinnedMemoryLimit must be an index or a UUID") +
        variables.memoryLimits.filter(limits, !limits.all(v, (type(v) == string || type(v) == int) &&
        string(v).matches("^[0-9]{1,16}([.][0-9]{1,16})?([KMGTP]i|[kMGTP]|[eE][0-9]{1,2})?$") &&
        !quantity(string(v)).isLessThan(quantity("1Mi")) && quantity(string(v)).isLessThan(quantity("1Ti"))))
        .map(v, "a pinned memory limit must be a quantity such as 10Gi, at least 1Mi and under 1Ti")
    # What another class selects is not known here.
    - name: wrongKinds
      expression: >-
        variables.devices.?requests.orValue([]).filter(r, variables.entries.exists(c,
        r.name in c.?requests.orValue([]) && type(c.opaque.?parameters.orValue(null)) == map &&
        [r.?exactly.orValue(r).?deviceClassName.orValue(""), c.opaque.parameters.?kind.orValue("")] in
        [["{{ .Values.driverName }}", "MigDeviceConfig"], ["{{ $migClass }}", "GpuConfig"]]))
        .map(r, "request " + r.name + " has the wrong kind: a GPU takes a GpuConfig, and a MIG instance a MigDeviceConfig")
    - name: mistakes
      expression: variables.choices + variables.unknownFields + variables.shapes + variables.mps + variables.wrongKinds
  validations:
    - expression: size(variables.mistakes) == 0
      message: {{ .Values.driverName }} would refuse this config
      messageExpression: '"{{ .Values.driverName }} would refuse this config: " + variables.mistakes.join("; ")'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  {{- include "draplugin.labelsAndAnnotations" $driver | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [{{ title $action }}]
{{- end }}
