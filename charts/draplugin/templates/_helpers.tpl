{{/*
Most helpers take (dict "root" $ "part" "driver"), where the part is driver, shim, mps or retirer.
The retirer derives the same names in draplugin/ops/uninstall/helm.py.
*/}}

{{- define "draplugin.prefix" -}}
{{- $chart := .Values.nameOverride | default "draplugin" -}}
{{- $name := contains $chart .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $chart) -}}
{{- .Values.fullnameOverride | default $name | trunc 55 | trimSuffix "-" -}}
{{- end -}}

{{- define "draplugin.name" -}}
{{ include "draplugin.prefix" .root }}-{{ .part }}
{{- end -}}

{{/* For objects with no namespace, so that releases of one name in two namespaces do not collide. */}}
{{- define "draplugin.clusterName" -}}
{{ include "draplugin.name" . }}.{{ .root.Release.Namespace }}
{{- end -}}

{{- define "draplugin.selector" -}}
app.kubernetes.io/name: draplugin
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .part }}
{{- end -}}

{{/* It also takes further "annotations". */}}
{{- define "draplugin.labelsAndAnnotations" -}}
labels:
  {{- include "draplugin.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .root.Values.commonLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- $annotations := merge (dict) (.annotations | default dict) }}
{{- if has .part (list "shim" "retirer") }}
  {{- $_ := set $annotations "helm.sh/resource-policy" "keep" }}
  {{- $_ := set $annotations "argocd.argoproj.io/sync-options" "Prune=false" }}
  {{- $_ := set $annotations "kustomize.toolkit.fluxcd.io/prune" "disabled" }}
  {{- /* An install changes each object that it adopts, which voids any deletion the retirer has under way. */}}
  {{- $retirer := include "draplugin.clusterName" (dict "root" .root "part" "retirer") }}
  {{- with and .root.Release.IsInstall (lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" $retirer) }}
    {{- $_ := set $annotations "draplugin/adopted-at" .metadata.resourceVersion }}
  {{- end }}
{{- end }}
{{- with $annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* It also takes the pod's default "annotations". */}}
{{- define "draplugin.podLabelsAndAnnotations" -}}
labels:
  {{- include "draplugin.selector" . | nindent 2 }}
  {{- with mergeOverwrite (dict) (.root.Values.commonLabels | default dict) (.root.Values.podLabels | default dict) }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
annotations:
  {{- mergeOverwrite .annotations (.root.Values.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{- define "draplugin.metadata" -}}
metadata:
  name: {{ include "draplugin.name" . }}
  namespace: {{ .root.Release.Namespace | quote }}
  {{- include "draplugin.labelsAndAnnotations" . | nindent 2 }}
{{- end -}}

{{- define "draplugin.clusterMetadata" -}}
metadata:
  name: {{ include "draplugin.clusterName" . }}
  {{- include "draplugin.labelsAndAnnotations" . | nindent 2 }}
{{- end -}}

{{/* The parts that run on GPU nodes, separated by spaces. */}}
{{- define "draplugin.nodeParts" -}}
driver{{ if .Values.shim.enabled }} shim{{ end }}
{{- end -}}

{{- define "draplugin.image" -}}
{{- $main := include "draplugin.imageFields" .root.Values.image | fromYaml -}}
{{- $own := (get .root.Values .part | default dict).image | default dict | include "draplugin.imageFields" | fromYaml -}}
{{- $image := merge (dict) $own $main -}}
{{- /* The driver's digest would override the part's own tag, and need not exist in another repository. */ -}}
{{- $apart := or $own.tag (ne $image.repository $main.repository) -}}
{{- $digest := not $apart | ternary $image.digest $own.digest -}}
{{- $tag := $image.tag | default .root.Chart.AppVersion -}}
image: {{ print $image.repository (empty $digest | ternary (print ":" $tag) (print "@" $digest)) | quote }}
imagePullPolicy: {{ $image.pullPolicy | default "IfNotPresent" }}
{{- end -}}

{{/* Each as trimmed text. YAML reads a tag such as 20260101 as a number. */}}
{{- define "draplugin.imageFields" -}}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{ $key }}: {{ kindIs "string" $value | ternary $value (int64 $value) | toString | trim | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{/* A value for an environment variable, in which the kubelet would expand $(NAME). */}}
{{- define "draplugin.literal" -}}
{{ . | toString | replace "$" "$$" | quote }}
{{- end -}}

{{- define "draplugin.resourceApi" -}}
{{- $version := .Values.resourceApiVersion | default "" | trimPrefix "resource.k8s.io/" -}}
{{- range list "v1" "v1beta2" "v1beta1" -}}
  {{- if and (not $version) ($.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s/DeviceClass" .)) -}}
    {{- $version = . -}}
  {{- end -}}
{{- end -}}
resource.k8s.io/{{ $version | default "v1" }}
{{- end -}}

{{/* A service account, with a ClusterRole of the given "rules". */}}
{{- define "draplugin.account" -}}
apiVersion: v1
kind: ServiceAccount
{{ include "draplugin.metadata" (dict "root" .root "part" .part "annotations" (.root.Values.serviceAccount).annotations) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "draplugin.clusterMetadata" . }}
rules:
  {{- .rules | trim | nindent 2 }}
  {{- /* As a rule of this role, the right lasts exactly as long as the part that needs it. */}}
  {{- if .root.Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ eq .part "retirer" | ternary "nonroot-v2" "privileged" }}]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "draplugin.clusterMetadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "draplugin.clusterName" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "draplugin.name" . }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end -}}

{{/*
The metadata of the object that the value metrics.<"key"> asks for, or nothing if it is off.
These belong to the driver, so that `helm uninstall` takes them.
*/}}
{{- define "draplugin.monitoringMetadata" -}}
{{- $metrics := .root.Values.metrics | default dict -}}
{{- $switch := get $metrics .key | default dict -}}
{{- if $switch.create -}}
{{- if not $metrics.enabled -}}
  {{- fail (printf "metrics.%s.create needs metrics.enabled: set that to true as well" .key) -}}
{{- end -}}
{{- $ours := include "draplugin.labelsAndAnnotations" (dict "root" .root "part" "driver") | fromYaml -}}
metadata:
  name: {{ include "draplugin.prefix" .root }}-{{ .key | kebabcase }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- $common := .root.Values.commonLabels | default dict }}
    {{- range $key, $_ := $common }}{{ $_ := unset $ours.labels $key }}{{ end }}
    {{- merge $ours.labels ($switch.labels | default dict) $common | toYaml | nindent 4 }}
{{- end -}}
{{- end -}}
