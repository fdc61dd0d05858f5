{{/* The values that a node group can override. */}}

{{/*
The driver's flags for those of them that are set in ".", which is the chart's values or one group's, as YAML.
*/}}
{{- define "draplugin.groupFlags" -}}
{{- $health := .health | default dict }}
{{- $flags := merge (pick . "dynamicMig" "consumableShares") (omit $health "xids") }}
{{- range $key, $flag := dict "count" "fakeGpus" "model" "fakeModel" }}
  {{- $_ := set $flags $flag (index ($.fakeGpus | default dict) $key) }}
{{- end }}
{{- range $key, $flag := dict "enabled" "mps" "enforceShares" "mpsEnforceShares" }}
  {{- $_ := set $flags $flag (index ($.mps | default dict) $key) }}
{{- end }}
{{- if kindIs "slice" .excludeGpus }}
  {{- $_ := set $flags "excludeGpus" (join "," .excludeGpus) }}
{{- end }}
{{- range $key, $value := $flags }}
{{- if not (kindIs "invalid" $value) }}
{{ kebabcase $key }}: {{ $value | quote }}
{{- end }}
{{- end }}
{{- with $health.xids }}
xids: "{{ range $xid, $grade := . }}{{ $xid }}={{ $grade | trim }},{{ end }}"
{{- end }}
{{- end -}}

{{/* As JSON, for --node-groups. A group's XID grades add to the chart's. */}}
{{- define "draplugin.nodeGroups" -}}
{{- $main := include "draplugin.groupFlags" .Values | fromYaml }}
{{- $groups := list }}
{{- range .Values.nodeGroups }}
  {{- $flags := include "draplugin.groupFlags" . | fromYaml }}
  {{- if $flags.xids }}
    {{- $_ := set $flags "xids" (print ($main.xids | default "") $flags.xids) }}
  {{- end }}
  {{- $groups = append $groups (dict "name" .name "nodeSelector" .nodeSelector "flags" $flags) }}
{{- end }}
{{- toJson $groups }}
{{- end -}}

{{/*
Takes (list $ "flag" "value"), and is not empty if some node may have that value. Rights, mounts and classes are for
the whole release, so they follow from this.
*/}}
{{- define "draplugin.someNodeHas" -}}
{{- $values := (first .).Values }}
{{- range $settings := prepend ($values.nodeGroups | default list) $values }}
  {{- if eq (get (include "draplugin.groupFlags" $settings | fromYaml) (index $ 1)) (last $) }}yes{{ end }}
{{- end }}
{{- end -}}

{{- define "draplugin.someNodeHasRealGpus" -}}
{{- if or (not (.Values.fakeGpus).count) (include "draplugin.someNodeHas" (list . "fake-gpus" "0")) }}yes{{ end }}
{{- end -}}

{{- define "draplugin.someNodeHeals" -}}
{{- range $flag := list "evict" "auto-reset" "dry-run" }}{{ include "draplugin.someNodeHas" (list $ $flag "true") }}{{ end }}
{{- end -}}

{{- define "draplugin.hasBrake" -}}
{{- if (.Values.admissionPolicy).create }}{{ include "draplugin.someNodeHeals" . }}{{ end }}
{{- end -}}

{{- define "draplugin.brakePercent" -}}
{{- kindIs "invalid" (.Values.brake).percent | ternary 10 (.Values.brake).percent | int }}
{{- end -}}

{{- define "draplugin.hasRetirer" -}}
{{- if or .Values.shim.enabled (include "draplugin.hasBrake" .) }}yes{{ end }}
{{- end -}}
