name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # A test upgrades from the last release.
          fetch-depth: 0
      # The test cluster needs root, and without it the tests would be skipped.
      - run: sudo make test REQUIRE_CLUSTER=1

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
      - uses: helm/kind-action@v1
        with:
          install_only: true
          version: v0.31.0
          kubectl_version: v1.34.3
      - run: make kind
      - run: make kind-uninstall
      - run: make kind-down
        if: always()
