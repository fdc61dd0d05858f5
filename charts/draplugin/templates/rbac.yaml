{{- define "draplugin.driverRules" }}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
# Its own node only, which RBAC cannot say: for the slice's owner, and to see a device plugin's GPUs.
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
# Its own node's too: to mount nothing into a volume that is read-only, and to see when a device plugin's pods end.
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
# For health: a condition on a claim's devices, Events, and the Node's condition. The admission policy narrows these.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [update, patch]}
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: [{{ .Values.driverName | quote }}]
  verbs: ["associated-node:update", "associated-node:patch"]
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- if (.Values.admissionPolicy).create }}
# For its own Node's condition, taints and GPU labels. Unless the values ask for those, the policy lets it only remove them.
- {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
{{- end }}
{{- if include "draplugin.someNodeHas" (list . "evict" "true") }}
# To evict a failed GPU's pods. The admission policy confines these to its own node.
- {apiGroups: [""], resources: [pods], verbs: [delete]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
{{- else if and (.Values.admissionPolicy).create (include "draplugin.someNodeHas" (list . "auto-reset" "true")) }}
# To have a monitoring pod let go of a GPU for its reset, likewise confined.
- {apiGroups: [""], resources: [pods], verbs: [delete]}
{{- end }}
# For a stand-in, which drains in the place of a driver that has crashed.
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [deletecollection]}
{{- end }}
{{- define "draplugin.shimRules" }}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [deletecollection]}
{{- if or (.Values.nodeLabels).enabled (include "draplugin.someNodeHas" (list . "evict" "true")) }}
# To remove the taint of a driver that has died, and the GPU labels after an uninstall.
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
{{- end }}
{{- if include "draplugin.someNodeHas" (list . "node-condition" "true") }}
# To remove the condition GPUUnhealthy after an uninstall.
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}
{{- end }}
{{- range $part := include "draplugin.nodeParts" . | splitList " " }}
---
{{ include "draplugin.account" (dict "root" $ "part" $part "rules" (include (printf "draplugin.%sRules" $part) $)) }}
{{- end }}
