{{- define "draplugin.retirerRules" }}
{{- $shim := include "draplugin.clusterName" (dict "root" . "part" "shim") }}
{{- $retirer := include "draplugin.clusterName" (dict "root" . "part" "retirer") }}
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles, clusterrolebindings]
  resourceNames: [{{ $shim }}, {{ $retirer }}]
  verbs: [get, delete]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames: [{{ $shim }}]
  verbs: [get, delete]
# It cannot delete its own permissions one by one, so it hands them to the garbage collector.
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [{{ $retirer }}], verbs: [patch]}
{{- end }}

{{- if include "draplugin.hasRetirer" . }}
{{- $this := dict "root" $ "part" "retirer" }}
{{- $prefix := include "draplugin.prefix" $ }}
{{ include "draplugin.account" (dict "root" $ "part" "retirer" "rules" (include "draplugin.retirerRules" $)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "draplugin.metadata" $this }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $prefix }}-driver, {{ $prefix }}-mps], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [{{ $prefix }}-driver], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $prefix }}-shim], verbs: [get, delete]}
  - {apiGroups: [""], resources: [serviceaccounts, resourcequotas], resourceNames: [{{ $prefix }}-shim], verbs: [get, delete]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $prefix }}-retirer], verbs: [get, delete]}
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [{{ $prefix }}-retirer], verbs: [get, delete, patch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], resourceNames: [{{ $prefix }}-retirer], verbs: [get, delete, patch]}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    resourceNames: [{{ $prefix }}-retirer]
    verbs: [get, delete, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "draplugin.metadata" $this }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $prefix }}-retirer}
subjects:
  - {kind: ServiceAccount, name: {{ $prefix }}-retirer, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: apps/v1
kind: Deployment
{{ include "draplugin.metadata" $this }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "draplugin.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- $annotations := dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "true" }}
      {{- include "draplugin.podLabelsAndAnnotations" (dict "root" $ "part" "retirer" "annotations" $annotations) | nindent 6 }}
    spec:
      serviceAccountName: {{ $prefix }}-retirer
      enableServiceLinks: false
      {{- /* A rollout waits for the retirer, so its new pods must not preempt it. */}}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- merge (dict) ((.Values.retirer).nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 8 }}
      {{- with (.Values.retirer).tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      # On a GPU node it would keep an autoscaler from taking that for empty.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            {{- range list "nvidia.com/gpu.present" "feature.node.kubernetes.io/pci-10de.present" "cloud.google.com/gke-accelerator" }}
            - {weight: 100, preference: {matchExpressions: [{key: {{ . }}, operator: DoesNotExist}]}}
            {{- end }}
      containers:
        - name: retirer
          {{- /* Not the shim's, which may be pinned to an older version than the rollout policy needs. */}}
          {{- include "draplugin.image" $this | nindent 10 }}
          command: [draplugin, retire, "--namespace={{ .Release.Namespace }}", "--prefix={{ $prefix }}"]
          env:
            {{- include "draplugin.logEnv" $ | nindent 12 }}
            - {name: DRAPLUGIN_WATCH_ROLLOUTS, value: {{ and (.Values.admissionPolicy).create .Values.shim.enabled | default false | quote }}}
            {{- if include "draplugin.hasBrake" $ }}
            - {name: DRAPLUGIN_BRAKE_PERCENT, value: {{ include "draplugin.brakePercent" $ | quote }}}
            - {name: DRAPLUGIN_BRAKE_SECONDS, value: {{ (.Values.brake).seconds | default 600 | int | quote }}}
            {{- end }}
            {{- if and (.Values.admissionPolicy).create .Values.shim.enabled (include "draplugin.someNodeHas" (list $ "mps" "true")) }}
            - {name: DRAPLUGIN_WATCH_MPS, value: "true"}
            {{- end }}
          {{- with (.Values.retirer).resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
{{- end }}
