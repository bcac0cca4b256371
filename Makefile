# `make run` is the place to start. Every target installs what it needs first.
PYTHON ?= python3
BIN := .venv/bin
TFX_BIN := .venv-tfx/bin
UV := $(or $(shell command -v uv 2>/dev/null),.tools/bin/uv)
LOCK := $(UV) pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate
# Without compiled bytecode, imports take two or three times as long.
IN_VENV := $(UV) pip install --quiet --compile-bytecode --python .venv --constraint requirements.lock
FLIGHTS := data/flights_tables/weather.csv
# .venv has the newest libraries: first what `make run` needs, then the tools for development.
LIGHT := .venv/.light
DEV := .venv/.dev
TFX := .venv-tfx/.installed
# A command under this reaches no network, and all that it starts ends with it.
APART := unshare --map-root-user --net --mount --uts --pid --fork --kill-child --mount-proc

# Keeps Google's and Amazon's libraries from looking for a cloud metadata server.
export NO_GCE_CHECK := true
export AWS_EC2_METADATA_DISABLED := true

.PHONY: install run test test-core test-tfx test-slow test-deploy test-clusters test-newest test-faults \
	dask-cluster lint format bench bench-store bench-clusters bench-fit lock

install: $(DEV) $(TFX) $(FLIGHTS)

# A first run compiles kernels on one core, so the other core compiles the Trainer's meanwhile.
run: $(LIGHT) $(FLIGHTS)
	$(BIN)/python -m fullcount.warm_up trees & \
		$(BIN)/fullcount run configs/flights.yaml; status=$$?; wait; exit $$status

test: test-core test-tfx

test-core: $(DEV) $(FLIGHTS)
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not services and not slow and not tfx" $(ARGS)

# The readers' tests run again here, since TFX brings an old pyarrow.
test-tfx: $(TFX) $(FLIGHTS)
	$(TFX_BIN)/pytest -q -n 2 --dist loadfile -m "not services and not slow and (tfx or old_pyarrow)" $(ARGS)

# The longest tests, such as scikit-learn's estimator checks and TFX's example modules.
test-slow: install
	$(BIN)/pytest -q -n 2 -m "slow and not tfx" $(ARGS)
	$(TFX_BIN)/pytest -q -n 2 -m "slow and (tfx or old_pyarrow)" $(ARGS)

# Starts Dask, SeaweedFS, Beam's job service, Airflow and MariaDB on loopback.
# Other environments are kept in .deploy.
test-deploy: install
	.ci/need mariadbd mariadb-server-core mariadb-client-core
	UV=$(UV) $(TFX_BIN)/pytest -v -m services tests/deploy tests/pipeline/test_stores.py $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-store)

# Starts Flink, Spark, Dask and SeaweedFS on hosts that are network namespaces. It needs Linux.
test-clusters: .deploy/clusters/.installed
	$(APART) $(BIN)/pytest -v -m services tests/clusters $(ARGS)

bench-clusters: .deploy/clusters/.installed
	$(APART) $(BIN)/python -m tests.clusters.benchmark $(ARGS)

# The suite on TFX 1.21, with Python 3.12 or NEWEST_PYTHON.
test-newest: | $(UV)
	UV=$(UV) tests/deploy/newest_tfx.sh -q $(ARGS)

# A Dask scheduler, two workers and SeaweedFS on loopback, until Ctrl-C.
dask-cluster: install
	$(TFX_BIN)/python -m tests.deploy.dask_cluster

test-faults: install
	$(TFX_BIN)/pytest -q tests/pipeline/test_faults.py --kills 20

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(DEV)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The peers include stock TFX, so the benchmarks run beside it.
# As after `pip install`, no module is compiled while it is timed.
bench: install
	$(TFX_BIN)/python -m compileall -q fullcount
	$(TFX_BIN)/python -m benchmarks $(ARGS)

bench-store: install
	$(TFX_BIN)/python -m tests.deploy.seaweed $(TFX_BIN)/python -m benchmarks.store s3://data $(ARGS)

# It trains in this process, on the newest libraries, as a notebook would.
bench-fit: $(DEV)
	$(BIN)/python -m benchmarks.fit $(ARGS)

bench-%: install
	$(TFX_BIN)/python -m benchmarks.$(subst -,_,$*) $(ARGS)

lock: | $(UV)
	$(LOCK) $(addprefix --extra ,metadata s3 mlflow flights bench dev) pyproject.toml -o requirements.lock
	$(LOCK) $(addprefix --extra ,tfx dask s3 flights bench dev) pyproject.toml -o requirements-tfx.lock
	echo 'apache-airflow>=3,<4' | $(LOCK) - -o tests/deploy/airflow3.lock
	echo 'apache-airflow>=2.10,<3' | $(LOCK) - -o tests/deploy/airflow2.lock
	echo 'kfp-kubernetes>=2.18' | $(LOCK) - -o tests/deploy/kfp.lock
	echo 'kserve' | $(LOCK) - -o tests/deploy/kserve.lock

.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv \
		|| { $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv; }

$(LIGHT): requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv
	$(IN_VENV) --editable '.[flights]' pip scikit-learn
	$(IN_VENV) --editable '.[metadata]' \
		|| echo "ML Metadata has no build for this Python and system. Runs are recorded without it."
	touch $@

$(DEV): $(LIGHT)
	$(IN_VENV) --editable '.[s3,mlflow,bench,dev]'
	$(BIN)/python -m compileall -q fullcount
	$(BIN)/python -m fullcount.warm_up
	touch $@

$(TFX): requirements-tfx.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-tfx
	$(UV) pip sync --quiet --compile-bytecode --python .venv-tfx requirements-tfx.lock
	$(UV) pip install --quiet --python .venv-tfx --no-deps --editable .
	touch $@

.deploy/clusters/.installed: $(DEV) $(TFX) $(FLIGHTS) tests/clusters/install.py
	.ci/need mvn maven default-jdk-headless
	.ci/need ip iproute2
	.ci/need ping iputils-ping
	.ci/need wirefilter vde-wirefilter vde-switch
	UV=$(UV) $(BIN)/python -m tests.clusters.install
	touch $@

$(FLIGHTS): | $(LIGHT)
	$(BIN)/python data/unpack_flights.py
