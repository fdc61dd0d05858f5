{{/*
In a rollout the DaemonSet controller deletes a node's old pod as soon as that pod is not Ready, even if the new one can
never start. So a bad image tag and a reboot together would leave the node with nobody to answer the kubelet.
This rule refuses that deletion until the retirer has set the pod's condition draplugin/Replaceable to True
(draplugin/retirer/rollout.py). It takes (dict "root" $ "parts" (list "shim")).
*/}}

{{- define "draplugin.rolloutVariables" -}}
{{- $digests := list }}
{{- range .parts }}
  {{- $digests = append $digests (include "draplugin.templateDigest" (dict "root" $.root "part" .)) }}
{{- end -}}
- name: conditions
  expression: dyn(oldObject).status.?conditions.orValue([])
- name: hasRun
  expression: >-
    dyn(oldObject).status.?containerStatuses.orValue([]).exists(c,
    c.restartCount > 0 || has(c.state.running) || has(c.state.terminated) || has(c.lastState.terminated))
# A mark carries the time at which the pod's readiness last changed, so it does not count after the next change.
- name: isMarked
  expression: >-
    variables.conditions.exists(ready, ready.type == "Ready" && variables.conditions.exists(mark,
    mark.type == "draplugin/Replaceable" && mark.status == "True" && mark.lastTransitionTime == ready.lastTransitionTime))
# Such a pod is deleted when its node no longer matches, which must not wait for the retirer.
- name: isAtRest
  expression: >-
    dyn(oldObject).metadata.?annotations[?"draplugin/template"].orValue("") in {{ toJson $digests }} &&
    variables.conditions.exists(c, c.type == "Ready" && c.status == "True") &&
    !variables.conditions.exists(c, c.type == "draplugin/Replaceable" && c.status == "False")
- name: isReplaceable
  expression: >-
    variables.isMarked || variables.isAtRest || !variables.hasRun || dyn(oldObject).status.phase in ["Failed", "Succeeded"]
{{- end -}}

{{- define "draplugin.rolloutRefusal" -}}
this pod may be the only one that works on its node, so it stays until its replacement is known to work
{{- end -}}

{{- define "draplugin.isDaemonSetController" -}}
request.userInfo.username == "system:serviceaccount:kube-system:daemon-set-controller"
{{- end -}}
