# What the stories share. They use only kubectl and helm, and only the context that their first argument names:
# the current one may be a cluster that matters.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

context=${1:?the first argument must name a kubeconfig context}
patience=300

kubectl() { command kubectl --context "$context" "$@"; }
helm() { command helm --kube-context "$context" --namespace draplugin "$@"; }

step() { printf '\n== %s\n' "$*"; }

show() {
  echo "\$ $*"
  "$@"
}

# Waits until `kubectl get "$@"` finds nothing. A failure to ask is not "nothing".
wait_until_gone() {
  local found end=$((SECONDS + patience))
  until found=$(kubectl get "$@" --ignore-not-found --output name) && [[ -z $found ]]; do
    ((SECONDS < end)) || { printf 'Still there after %s s:\n%s\n' "$patience" "$found" >&2; return 1; }
    sleep 1
  done
}

run_example() {
  show kubectl -n default apply -f examples/one-gpu.yaml
  show kubectl -n default wait --for=condition=Ready pod/one-gpu --timeout="${patience}s"
  show kubectl -n default exec one-gpu -- nvidia-smi -L
}

explain_failure() {
  (($? != 0)) || return 0
  set +e
  step "That failed. This is the state of things."
  kubectl get pods,resourceclaims,resourceslices --all-namespaces --output wide
  kubectl get events --all-namespaces --field-selector type=Warning
  kubectl -n draplugin logs --selector app.kubernetes.io/name=draplugin --prefix --tail 30
} >&2
trap explain_failure EXIT
