{{- /* The mistakes that values.schema.json cannot find, or cannot explain. This file renders nothing. */}}

{{- range $name, $image := dict "image" .Values.image "shim.image" .Values.shim.image "mps.image" (.Values.mps).image }}
  {{- $repository := ($image).repository | default "" | trim }}
  {{- if regexMatch "@|:[^/]*$" $repository }}
    {{- fail (printf "%s.repository %q has a tag or a digest: move that to %[1]s.tag or %[1]s.digest" $name $repository) }}
  {{- else if not (regexMatch "^((([A-Za-z0-9.-]+|\\[[0-9A-Fa-f:]+])(:[0-9]+)?/)?[a-z0-9._-]+(/[a-z0-9._-]+)*)?$" $repository) }}
    {{- fail (printf "%s.repository %q is not an image's name: write registry/path in lower case, with no scheme and no slash at the end" $name $repository) }}
  {{- end }}
  {{- /* YAML hands over 1.0, 01 and 1e0 all as 1. A date, such as 20260101, is not written in those ways. */}}
  {{- if and (kindIs "float64" ($image).tag) (not (regexMatch "^20[2-9][0-9](0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])[0-9]{0,6}$" (printf "%.0f" $image.tag))) }}
    {{- /* What already runs may stay: --reuse-values turns even `--set image.tag=42` into such a number. */}}
    {{- $part := get (dict "image" "driver" "shim.image" "shim" "mps.image" "mps") $name }}
    {{- $running := lookup "apps/v1" "DaemonSet" $.Release.Namespace (include "draplugin.name" (dict "root" $ "part" $part)) }}
    {{- if not (and $running (hasSuffix (printf ":%.0f" $image.tag) (first $running.spec.template.spec.containers).image)) }}
      {{- fail (printf "%s.tag has been read as the number %v, which may not be what you typed: put it in quotes, or use --set-string" $name $image.tag) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $socket := printf "%s/plugins/%s/draplugin/run/driver-00000000.sock" (.Values.kubeletDir | trim | clean) .Values.driverName }}
{{- if gt (len $socket) 107 }}
  {{- fail (printf "driverName and kubeletDir are %d bytes too long together, since the socket %s may have only 107" (sub (len $socket) 107) $socket) }}
{{- end }}

{{- /* Our pods mount it, writable, at the same path. The image has its programs in /opt/draplugin. */}}
{{- with include "draplugin.hookDir" . }}
  {{- if or (not (hasPrefix "draplugin" (base .))) (hasPrefix "/opt/draplugin/" (print . "/")) }}
    {{- fail (printf "hookDir %q must be a directory of its own, whose name starts with draplugin, such as /opt/draplugin-hooks" .) }}
  {{- end }}
{{- end }}

{{- range $value := list "commonLabels" "podLabels" }}
  {{- range $key := list "name" "instance" "component" "version" "managed-by" }}
    {{- $isOurs := or (eq $value "commonLabels") (has $key (list "name" "instance" "component")) }}
    {{- if and $isOurs (hasKey (get $.Values $value | default dict) (print "app.kubernetes.io/" $key)) }}
      {{- fail (printf "%s may not set app.kubernetes.io/%s, which the chart sets itself" $value $key) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* The shim, the preStop hook and the commands would not know of these, and must agree with the driver. */}}
{{- range .Values.extraArgs }}
  {{- with regexFind "^\\s*--(node-name|driver-name|kubelet-dir|cdi-dir|probe-port|metrics-port|mps-shm-dir)\\b" . }}
    {{- fail (printf "extraArgs may not set %s, which the chart sets for all its pods" .) }}
  {{- end }}
{{- end }}

{{- $names := list }}
{{- range $settings := .Values.nodeGroups }}
  {{- if has $settings.name $names }}
    {{- fail (printf "nodeGroups has two groups named %s" $settings.name) }}
  {{- end }}
  {{- $names = append $names $settings.name }}
  {{- $flags := include "draplugin.groupFlags" $settings | fromYaml }}
  {{- $inEffect := merge (dict) $flags (include "draplugin.groupFlags" $.Values | fromYaml) }}
  {{- if and (eq (get $flags "mps-enforce-shares") "true") (ne (get $inEffect "mps") "true") }}
    {{- fail (printf "in node group %s, mps.enforceShares needs mps.enabled" $settings.name) }}
  {{- end }}
{{- end }}
{{- if and (.Values.mps).enforceShares (not (include "draplugin.someNodeHas" (list $ "mps" "true"))) }}
  {{- fail "mps.enforceShares needs mps.enabled" }}
{{- end }}

{{- range $flag, $value := dict "evict" "health.evict" "node-condition" "health.nodeCondition" }}
  {{- if and (include "draplugin.someNodeHas" (list $ $flag "true")) (not ($.Values.admissionPolicy).create) }}
    {{- fail (printf "%s needs admissionPolicy.create: nothing else confines a node's rights to its own pods and Node" $value) }}
  {{- end }}
{{- end }}

{{- if and (include "draplugin.someNodeHeals" .) (not (.Values.admissionPolicy).create) (ne (include "draplugin.brakePercent" .) "100") }}
  {{- fail "the brake on healing needs admissionPolicy.create, or one node could answer for any other: turn that on, or do without the brake with brake.percent=100" }}
{{- end }}

{{- if and (.Values.nodeLabels).enabled (not (.Values.admissionPolicy).create) }}
  {{- fail "nodeLabels.enabled needs admissionPolicy.create: nothing else confines a node's rights to its own Node's GPU labels" }}
{{- end }}

{{- /* What a node has stored lies under these three, so they stay as the pods that work have them. */}}
{{- $wanted := dict "driverName" .Values.driverName "kubeletDir" (.Values.kubeletDir | trim | clean) "cdiDir" (.Values.cdiDir | trim | clean) }}
{{- $hasChanged := false }}
{{- range $part := list "driver" "shim" }}
  {{- with lookup "apps/v1" "DaemonSet" $.Release.Namespace (include "draplugin.name" (dict "root" $ "part" $part)) }}
    {{- $hasChanged = or $hasChanged (not (deepEqual $wanted (include "draplugin.placesOf" .spec.template | fromYaml))) }}
  {{- end }}
{{- end }}
{{- $accounts := list (print (include "draplugin.prefix" $) "-driver") (print (include "draplugin.prefix" $) "-shim") }}
{{- $pods := list }}
{{- if $hasChanged }}{{ $pods = (lookup "v1" "Pod" .Release.Namespace "").items }}{{ end }}
{{- range $pod := $pods }}
  {{- if and (has $pod.spec.serviceAccountName $accounts) (first ($pod.status.containerStatuses | default list) | default dict).ready }}
    {{- range $key, $old := include "draplugin.placesOf" $pod | fromYaml }}
      {{- if ne $old (get $wanted $key) }}
        {{- fail (printf "%s cannot change from %s to %s, since pod %s works with the old one. Uninstall, run 'draplugin uninstall' until nothing is left, and install again" $key $old (get $wanted $key) $pod.metadata.name) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
