PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 4
BENCHMARKS ?= cli recovery snapshots spares session resize throughput holding agents frameworks slow_ranks ui
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
TORCH := torch==2.13.0
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install
FAST_VENV := $(VENV)-fast
FAST_TESTS := coordinator dialects jobspec kube model operator plan protocol explain/test_rules.py manual/test_pages.py

.PHONY: chart docs picture demo test test-fast test-deployed test-oldest bench soak gpu-check gpu-check-wheels lint format

demo: $(VENV)/.examples
	@rm -rf $(VENV)/demo
	$(BIN)/torchrelay run --local --workers 2 examples/resumable.py --backend gloo \
		--checkpoints $(VENV)/demo --snapshot-budget 1 --kill-at 210

# The tests start hundreds of Pythons, and pods see the checkout read-only, so it is compiled once here.
test: $(VENV)/.dev
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

# Its own environment has no torch, so it installs in seconds.
test-fast: $(FAST_VENV)/.test
	$(FAST_VENV)/bin/pytest -n auto -m 'not (cluster or slow or soak)' $(addprefix tests/,$(FAST_TESTS)) $(ARGS)

test-deployed: $(VENV)/.dev
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n $(WORKERS) --deployed -m 'cluster and not (soak or hour)' $(ARGS)

# test_jobs.py is left out, as pods do not see PYTHONPATH. The old huggingface_hub lacks the new one's plugin.
test-oldest: $(VENV)/oldest/.installed
	PYTHONPATH=$(abspath $(VENV)/oldest) PINNED_VERSIONS=$(abspath tests/train/frameworks/oldest.txt) \
		$(BIN)/pytest -n $(WORKERS) -p no:huggingface_hub -m 'not cluster' \
		tests/train/frameworks --ignore tests/train/frameworks/test_jobs.py $(ARGS)

chart: $(VENV)/.dev
	$(BIN)/python scripts/chart.py

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

picture: $(VENV)/.dev
	$(BIN)/python -m scripts.picture
	$(BIN)/python -m scripts.dashboard_picture

bench: $(VENV)/.dev $(VENV)/.bench
	@$(BIN)/python -m compileall -q src
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

soak: $(VENV)/.dev test-oldest
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n $(WORKERS) -m soak $(ARGS)

# Builds no $(VENV), as the machine may have no network. It uses one that exists, unless PYTHON is given.
gpu-check:
	@$(or $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) -m gpu_check $(ARGS)

gpu-check-wheels:
	$(PYTHON) -m pip download --no-deps --only-binary=:all: --dest gpu_check/wheels --python-version $(GPU_PYTHON) \
		--platform manylinux2014_$(GPU_ARCH) --platform manylinux_2_28_$(GPU_ARCH) msgspec

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src/kubeflow $(BIN)/lint-imports
	$(BIN)/python scripts/check_source.py

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "torchrelay needs Python 3.10 or later; set PYTHON to one")'
	$(PYTHON) -m venv $(VENV)

# pip fetches torch, as its settings may lead to a CPU build.
$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --no-deps '$(TORCH)' uv

# A stamp for each extra, so that the demo does not wait for the test tools.
$(VENV)/.examples $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	@echo "Installing torchrelay and $(TORCH) into $(VENV). The first time takes a minute or more."
	$(INSTALL) '$(TORCH)' --editable '.[$*]'
	@touch $@

# The site needs no torch.
$(VENV)/.docs: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[docs]'
	@touch $@

$(FAST_VENV)/.test: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --editable '.[test]'
	@touch $@

# Shadows the packages of $(VENV), which supplies torch and the other dependencies.
$(VENV)/oldest/.installed: tests/train/frameworks/oldest.txt | $(VENV)/.dev
	rm -rf $(@D)
	$(BIN)/pip install --no-deps --target $(@D) --requirement $<
	@touch $@
