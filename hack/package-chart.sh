#!/usr/bin/env bash
# Packages the chart for a release, with the published image as its default.
set -euo pipefail
usage="usage: $0 VERSION IMAGE_REPOSITORY DIRECTORY"
version=${1:?$usage} repository=${2:?$usage} destination=${3:?$usage}
chart=$(dirname "$0")/../charts/draplugin

for field in version appVersion; do
  if ! grep -Fqx "$field: $version" "$chart/Chart.yaml"; then
    echo "The $field in Chart.yaml is not $version: correct it, or the tag." >&2
    exit 1
  fi
done

copy=$(mktemp -d)
trap 'rm -r "$copy"' EXIT
cp -R "$chart/." "$chart/../../LICENSE" "$copy"
sed "s|^  repository: draplugin$|  repository: $repository|" "$chart/values.yaml" >"$copy/values.yaml"
helm package "$copy" --destination "$destination"
