#!/usr/bin/env bash
# Installs the chart with fake GPUs, from an image that the nodes already have, and runs an example.
image=${2:?usage: $0 CONTEXT REPOSITORY:TAG}
# shellcheck source=hack/story.bash
source "$(dirname "$0")/story.bash"

step "Install the chart, with fake GPUs on each worker."
show helm upgrade --install draplugin charts/draplugin --create-namespace --values hack/fake-gpus.yaml \
  --set-string "image.repository=${image%:*},image.tag=${image##*:}"
show kubectl -n draplugin rollout status daemonset/draplugin-driver daemonset/draplugin-shim --timeout="${patience}s"
show kubectl get resourceslices

step "A pod claims a GPU, and sees it."
run_example
show kubectl -n default get resourceclaims
