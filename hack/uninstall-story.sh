#!/usr/bin/env bash
# After install-story.sh: uninstalls the driver under a running GPU pod, and fails unless the pod can still be
# deleted and nothing is left.
# shellcheck source=hack/story.bash
source "$(dirname "$0")/story.bash"

ours=app.kubernetes.io/name=draplugin
kinds=pods,daemonsets,deployments,serviceaccounts,resourcequotas,roles,rolebindings,clusterroles,clusterrolebindings
kinds+=,validatingadmissionpolicies,validatingadmissionpolicybindings,deviceclasses

step "The chart is installed, and a pod has a GPU."
helm status draplugin >/dev/null
run_example
claim=$(kubectl -n default get pod one-gpu --output 'jsonpath={.status.resourceClaimStatuses[0].resourceClaimName}')

step "The driver is uninstalled under it. The shim stays, and the pod keeps its GPU."
show helm uninstall draplugin
wait_until_gone -n draplugin pods --selector "$ours,app.kubernetes.io/component=driver"
show kubectl -n draplugin rollout status daemonset/draplugin-shim --timeout="${patience}s"
show kubectl -n default exec one-gpu -- nvidia-smi -L

step "With no driver, the pod can still be deleted, and its claim goes with it."
show kubectl -n default delete -f examples/one-gpu.yaml --timeout="${patience}s"
wait_until_gone -n default resourceclaim "$claim"

step "Nobody needs the shim now, so it retires."
wait_until_gone "$kinds" --all-namespaces --selector "$ours"
wait_until_gone resourceslices --field-selector spec.driver=gpu.nvidia.com
echo "Nothing of draplugin is left."
