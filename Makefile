PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
# Or each process of the tests would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

# Enough to keep two cores busy, since tests spend over half of their time waiting.
WORKERS ?= 5
ROUNDS ?= 100
FAILOVERS ?= 5
FAULTS ?= 10000
# Seconds of steady flow before each fault of the cluster drill, and after it.
CALM ?= 4
NOW := $(shell date +%s)
SEED ?= $(NOW)
DRILL = DRILL_SEED=$(SEED) $(BIN)/pytest -q -s --timeout=0 --on-disk -o tmp_path_retention_policy=all

.PHONY: run cluster test quick drill smoke lint docs bench lock proto reference picture

run: .venv/run.installed  ## Serve the example app on SQLite, and let it deliver to loopback
	DULY_ALLOW_HOSTS="$${DULY_ALLOW_HOSTS-127.0.0.0/8,::1}" \
		exec $(BIN)/duly serve examples/invoices.py:app --port $(PORT) --show-link

cluster: .venv/dev.installed  ## Start Redis, etcd and three nodes on the ports after PORT
	@exec $(BIN)/python -u -m tests.drill.cluster_local $(PORT)

test: .venv/dev.installed  ## Run every test, with a throwaway PostgreSQL, Redis and etcd
	$(BIN)/pytest -n $(WORKERS) --dist=loadfile --no-loadscope-reorder $(ARGS)

quick: .venv/dev.installed  ## Run the tests that need no server, browser or subprocess
	$(BIN)/pytest -n $(WORKERS) --dist=worksteal -m quick $(ARGS)

drill: .venv/dev.installed  ## Move money, then deliver from a cluster, through kills, freezes and restarts
	DRILL_ROUNDS=$(ROUNDS) $(DRILL) tests/drill -k applied_once $(ARGS)
	DRILL_CALM=$(CALM) $(DRILL) tests/drill -k each_fault $(ARGS)
	DRILL_ROUNDS=$(FAILOVERS) $(DRILL) tests/drill/test_failover.py $(ARGS)
	DRILL_ROUNDS=$(FAILOVERS) $(DRILL) tests/drill/test_sentinel.py $(ARGS)
	$(DRILL) tests/store/test_against_model.py $(ARGS)
	LONE_OPERATOR_SEASONS=600 $(DRILL) tests/seasons/test_approvals.py -k further_than $(ARGS)
	$(DRILL) $$(grep -rl --include='test_*.py' --exclude-dir=drill -e tests.support.sizes -e hypothesis tests) $(ARGS)
	$(DRILL) tests/drill/test_plans.py $(ARGS)
	DRILL_FAULTS=$(FAULTS) $(DRILL) tests/drill/test_simulation.py $(ARGS)

smoke:  ## Run a few tests on the lowest declared versions, beside Celery, and on Python 3.13
	.ci/smoke $(ARGS)

lint: .venv/dev.installed  ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv-docs/installed  ## Build the manual as a site in site/, and check its links
	rm -rf site
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning --nitpicky --conf-dir docs . site

bench: .venv/bench.installed  ## Measure Duly beside its peers
	$(BIN)/python -m bench $(ARGS)

proto: .venv/dev.installed  ## Generate the gRPC code again after a change to the .proto
	$(BIN)/pip install --quiet uv
	$(PROTOC) -Isrc --python_out=src --pyi_out=src --grpc_python_out=src duly/rpc/delivery.proto

reference: .venv/dev.installed  ## Write docs/reference/python.md again after a change to the public API
	$(BIN)/python -m tests.surface.reference

picture: .venv/dev.installed  ## Take docs/console.png again after a change to the console's looks
	$(BIN)/python -m tests.console.picture

lock: $(BIN)/python  ## Pin the requirements again after a change to pyproject.toml
	$(BIN)/pip install --quiet uv
	$(LOCK) --all-extras --group dev --group bench -o requirements/constraints.txt
	$(LOCK) -c requirements/constraints.txt -o requirements/run.txt
	$(LOCK) -c requirements/constraints.txt --all-extras --group dev -o requirements/dev.txt
	$(LOCK) -c requirements/constraints.txt --all-extras --group bench -o requirements/bench.txt
	$(subst pyproject.toml,requirements/generator.in,$(LOCK)) -o requirements/generator.txt
	$(subst pyproject.toml,--group docs,$(LOCK)) -o requirements/docs.txt

# Generated code runs on newer releases of protobuf, and never on older ones.
PROTOC = $(BIN)/uv run --no-project --isolated --python 3.11 --with grpcio-tools==1.62.3 --with 'setuptools<80' \
	python -m grpc_tools.protoc
LOCK = $(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv-docs/installed: requirements/docs.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

.venv/%.installed: requirements/%.txt pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check -r $<
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
	touch $@
