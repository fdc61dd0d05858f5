PYTHON ?= python3
IMAGE ?= draplugin:dev
# Each is a version that conda-forge has, or a directory with the programs. The kubelets follow K8S unless given.
K8S ?= 1.34.3
KUBELETS ?=
K8S_VERSIONS ?= 1.32.3 1.33.4 1.34.3
CONTAINERD ?= 1
# Options for pytest, such as: -k uninstall
TESTS ?=
# Cluster tests mostly wait, so several clusters run side by side even on two cores.
CLUSTERS ?= 5
KIND_CLUSTER ?= draplugin

# The tests start hundreds of processes, and each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

BIN = .venv/bin
WIRE = draplugin/kubelet/wire
protoc = $(BIN)/python -m grpc_tools.protoc -I$(WIRE)=protos --python_out=$(1) --pyi_out=$(1) protos/*.proto
compile = uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header
# The locks list every package. Left to resolve, an older pip takes the newest version of one
# that is named with an extra, such as coverage[toml], and then refuses it for having no hash.
install_locked = $(BIN)/pip install -q --no-compile --no-deps --require-hashes
# The demo imports none of these, and they are half of pip's time: the Kubernetes client's asyncio stack, CEL, metrics.
NOT_IN_DEMO = aiohappyeyeballs aiohttp aiohttp-retry aiosignal attrs frozenlist multidict propcache yarl \
	cel-expr-python prometheus-client tzdata

.PHONY: demo demo-cluster check lint test test-cluster test-matrix test-vm test-gpu wheels bench chaos protos image lock
.PHONY: test-without-cluster test-cache kind kind-uninstall kind-down

demo: .venv/demo.stamp
	@PYTHONPATH="$$PWD" $(BIN)/python -m draplugin demo

demo-cluster: .venv/dev.stamp
	@$(BIN)/python -m tests.cluster.demo $(K8S)

check: lint
	$(BIN)/pytest -q -n 6 --dist worksteal --cov --cov-report=term:skip-covered tests/fast

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call protoc,"$$fresh") && \
		diff -r -x __init__.py -x __pycache__ "$$fresh/$(WIRE)" $(WIRE) || \
		{ echo "The gRPC stubs are stale: run 'make protos'."; exit 1; }

test: .venv/dev.stamp
	@$(MAKE) --no-print-directory -j 2 test-without-cluster test-cache
	@$(MAKE) --no-print-directory test-cluster TESTS="-m 'not repeat'"

test-without-cluster: check
	$(BIN)/pytest -q -n 6 --dist worksteal tests/node tests/chart

test-cache: .venv/dev.stamp
	@$(BIN)/python -m tests.harness.fill_cache "$(K8S)"

test-cluster: .venv/dev.stamp
	@if $(BIN)/python -m tests.harness.host; then \
		$(BIN)/pytest -q -n $(CLUSTERS) --dist worksteal --k8s "$(K8S)" --kubelets "$(KUBELETS)" \
			--containerd "$(CONTAINERD)" $(TESTS) tests/cluster; \
	else test -z "$(REQUIRE_CLUSTER)"; fi

test-matrix:
	@for version in $(K8S_VERSIONS); do $(MAKE) test-cluster K8S=$$version REQUIRE_CLUSTER=1 || exit; done
	@$(MAKE) test-cluster CONTAINERD=2 REQUIRE_CLUSTER=1

test-vm: .venv/dev.stamp
	$(BIN)/pytest -q --k8s "$(K8S)" $(TESTS) tests/vm

test-gpu:
	@PYTHON=$(PYTHON) hack/test-gpu.sh $(GPU_TESTS)

# For test-gpu on a machine with no network, whose Python is FOR_PYTHON.
wheels: .venv/runtime.stamp
	rm -rf wheels
	$(BIN)/pip download -q --only-binary :all: $(if $(FOR_PYTHON),--python-version $(FOR_PYTHON)) -d wheels \
		--no-deps --require-hashes -r requirements/runtime.txt
	$(BIN)/pip download -q --only-binary :all: -d wheels $$(grep -Eo '^pytest(-timeout)?==\S+' requirements/dev.txt)

bench: .venv/dev.stamp
	@$(BIN)/python -m tests.cluster.bench $(K8S) $(BENCH)

chaos: .venv/dev.stamp
	$(BIN)/python -m tests.cluster.chaos $(K8S) --containerd $(CONTAINERD) $(CHAOS)

protos: .venv/dev.stamp
	$(call protoc,.)

image:
	docker build $(if $(TOOLKIT),--build-arg TOOLKIT=$(TOOLKIT)) -t $(IMAGE) .

kind:
	@hack/kind-up.sh $(KIND_CLUSTER)

kind-uninstall:
	@hack/uninstall-story.sh kind-$(KIND_CLUSTER)

kind-down:
	kind delete cluster --name $(KIND_CLUSTER)

lock:
	$(compile) pyproject.toml -o requirements/runtime.txt
	$(compile) --group build -o requirements/build.txt
	$(compile) --group dev -c requirements/runtime.txt -c requirements/build.txt -o requirements/dev.txt

.venv/venv.stamp:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/demo.stamp: requirements/runtime.txt Makefile .venv/venv.stamp
	@awk -F == '/^[a-z]/ { skip = index(" $(NOT_IN_DEMO) ", " " $$1 " ") } !skip' $< > .venv/demo.txt
	$(install_locked) -r .venv/demo.txt
	@touch $@

.venv/runtime.stamp: requirements/runtime.txt requirements/build.txt pyproject.toml .venv/venv.stamp
	$(install_locked) -r requirements/runtime.txt -r requirements/build.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	@touch $@

.venv/dev.stamp: requirements/dev.txt .venv/runtime.stamp
	$(install_locked) -r requirements/dev.txt
	$(BIN)/pip check
	@touch $@
