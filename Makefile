PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)

SOAKS := soak-tests soak-signals soak-programs soak-rollbacks soak-simulator
.PHONY: demo demo-heal docs test test-training test-usage test-stacks test-cluster quick lint bench soak $(SOAKS) minio

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

# Apart from .venv, since DeepSpeed and JAX slow down the import of whatever finds them.
.venv-stacks/ready: pyproject.toml requirements-stacks.txt
	$(PYTHON) -m venv .venv-stacks
	.venv-stacks/bin/pip install --quiet torch==2.13.0
	.venv-stacks/bin/pip install --quiet -r requirements-stacks.txt
	touch $@

minio:
	@command -v minio >/dev/null \
	  || micromamba create --yes --quiet --prefix $(CURDIR)/.tools -c conda-forge minio-server \
	  || echo "Could not install minio-server with micromamba: the S3 tests will be skipped."

demo: .venv/ready
	$(BIN)/python examples/language_model/demo.py

demo-heal: .venv/ready
	$(BIN)/python examples/language_model/demo_heal.py

# The manual's programs, a clean install, the drill and real models. They take minutes, and so have their own target.
USAGE := tests/drill tests/test_manual.py tests/test_install.py tests/torch/test_real_jobs.py tests/convert/test_distilgpt2.py
# What trains under torch and its frameworks, much of it on several ranks.
TRAINING := tests/torch tests/frameworks
RUN_TESTS := tests/run.sh -q -rs -n 2 --dist worksteal -m "not soak" --durations=15

test: .venv/ready minio
	$(RUN_TESTS) $(USAGE:%=--ignore=%) $(TRAINING:%=--ignore=%)

test-training: .venv/ready minio
	$(RUN_TESTS) $(USAGE:%=--ignore=%) $(TRAINING)

test-usage: .venv/ready minio
	$(RUN_TESTS) $(USAGE)

test-stacks: .venv-stacks/ready
	PATH="$(CURDIR)/.venv-stacks/bin:$$PATH" tests/run.sh -q -rs -m "not soak" --durations=5 tests/stacks

# Both MPIs with compilers of their own, and Debian's Slurm and file systems, which are unpacked and not installed.
.cluster/ready: tests/cluster/install.sh
	tests/cluster/install.sh $(CURDIR)/.cluster
	touch $@

test-cluster: .venv/ready .cluster/ready minio
	tests/run.sh -q -rs --durations=5 tests/cluster tests/drill/test_compiled.py

docs: .venv/ready
	rm -rf build/pages && mkdir -p build/pages
	cp -r README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples build/pages
	$(BIN)/mkdocs build

quick: .venv/ready
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not soak"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python -m benchmarks --chart docs/performance.png

# Most parts keep only one core busy, so two run at a time.
soak: .venv/ready .venv-stacks/ready minio
	$(MAKE) --jobs=2 --output-sync --keep-going $(SOAKS)

soak-tests:
	$(BIN)/pytest -q -rs -m soak
	PATH="$(CURDIR)/.venv-stacks/bin:$$PATH" tests/run.sh -q -rs -m soak tests/stacks

soak-signals:
	$(BIN)/python -m tests.launch.kills --kills 300 --seed 1
	$(BIN)/python -m tests.launch.interrupts --jobs 200 --seed 1

soak-programs:
	$(BIN)/python -m tests.state.programs --count 10000 --seed 1

soak-rollbacks:
	$(BIN)/python -m tests.simulator.rollbacks

soak-simulator:
	$(BIN)/python -m tests.simulator --schedules 100000 --flips 10000 --seed 1 --jobs 2
	$(BIN)/python -m tests.simulator --deltas --schedules 100000 --seed 1 --jobs 2
