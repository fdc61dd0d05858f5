#!/usr/bin/env bash
# Makes a kind cluster, unless it is there, and loads this checkout's image into it.
# No test can run this file, so whatever needs neither Docker nor kind belongs in install-story.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
name=${1:?usage: $0 CLUSTER}

for program in docker kind kubectl helm; do
  command -v "$program" >/dev/null || { echo "This needs $program on the PATH." >&2; exit 1; }
done

# Fake GPUs need nothing from NVIDIA's toolkit image.
docker build --build-arg TOOLKIT=none --tag localhost/draplugin:kind .
# A tag of its own for each build, so that a second run rolls the pods.
id=$(docker image inspect --format '{{.Id}}' localhost/draplugin:kind)
image=localhost/draplugin:kind-${id: -12}
docker tag localhost/draplugin:kind "$image"

if ! grep -Fqx "$name" <<<"$(kind get clusters)"; then
  kind create cluster --name "$name" --config hack/kind.yaml --wait 5m
fi
kind load docker-image --name "$name" "$image"

exec hack/install-story.sh "kind-$name" "$image"
