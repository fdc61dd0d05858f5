#!/usr/bin/env bash
# Runs tests/gpu with the packages that are at hand. Only where there are none does it need a network.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export WORKLOAD_PYTHON=$python PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

has_packages() {
  "$1" -c 'import kubernetes, pytest, pytest_timeout, draplugin.cli.serve, draplugin.gpu.worker.__main__' 2>/dev/null
}

if has_packages .venv/bin/python; then
  python=.venv/bin/python
elif has_packages "$python"; then
  :
elif [[ -d wheels ]]; then
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  "$python" -m pip install -q --no-index --no-deps --target "$site" wheels/*.whl
  PYTHONPATH=$PYTHONPATH:$site
else
  make .venv/dev.stamp || { echo "With no network, bring wheels/ from 'make wheels' on another machine." >&2; exit 1; }
  python=.venv/bin/python
fi
"$python" -m pytest -v tests/gpu "$@"
