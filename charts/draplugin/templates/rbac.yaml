{{- define "draplugin.driverRules" }}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
# Its own node only, which RBAC cannot say: for the slice's owner, and to see a device plugin's GPUs.
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
# For health: a condition on a claim's devices, Events, and the Node's condition. The admission policy narrows these.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [update, patch]}
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: [{{ .Values.driverName | quote }}]
  verbs: ["associated-node:update", "associated-node:patch"]
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- if include "draplugin.someNodeHas" (list . "node-condition" "true") }}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}
{{- if include "draplugin.someNodeHas" (list . "evict" "true") }}
# To evict a failed GPU's pods, and to taint the node meanwhile. The admission policy confines these to its own node.
- {apiGroups: [""], resources: [pods], verbs: [delete]}
- {apiGroups: [""], resources: [pods/status, nodes], verbs: [patch]}
{{- end }}
# For when the preStop hook has to leave in a frozen driver's place.
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [deletecollection]}
{{- end }}
{{- define "draplugin.shimRules" }}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [deletecollection]}
{{- if include "draplugin.someNodeHas" (list . "evict" "true") }}
# To remove the taint of a driver that has died.
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
{{- end }}
{{- end }}
{{- range $part := include "draplugin.nodeParts" . | splitList " " }}
---
{{ include "draplugin.account" (dict "root" $ "part" $part "rules" (include (printf "draplugin.%sRules" $part) $)) }}
{{- end }}
