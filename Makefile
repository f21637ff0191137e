PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A worker for each core, with a file's tests together, as they share its servers. Idle torch threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: run test test-long test-slow test-compile test-packers gpu-check lint format dev
.PHONY: test-clients pin-clients check-pins test-compile-all test-ranges test-ranges-lowest test-ranges-highest

# make run ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
run: $(VENV)/.run
	exec $(BIN)/fairlane serve $(ARGS)

test: dev
	$(PYTEST) $(ARGS)

test-long: dev
	$(PYTEST) -m long $(ARGS)

test-slow: dev
	$(BIN)/pytest -m slow $(ARGS)

test-compile: dev
	$(BIN)/pytest -m compiles $(ARGS)

# Only their packing code is imported, so they need few of their dependencies, and any platform's wheel will do.
PACKERS := autoawq==0.2.7.post3 auto-gptq==0.7.1 compressed-tensors==0.21.0 loguru==0.7.3

test-packers: dev
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(VENV)/packers --no-deps $(PACKERS) \
		--python-version 3.11 --python-platform x86_64-manylinux_2_28
	PYTHONPATH=$(abspath $(VENV)/packers) $(BIN)/pytest -m packers tests/engine/models $(ARGS)

# The clients' pins conflict with constraints.txt, so they have an environment of their own. It needs node and npm.
CLIENTS_VENV ?= $(VENV)/clients
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

test-clients: $(CLIENTS_VENV)/.installed
	SERVER_PYTHON=$(abspath $(BIN)/python) OMP_WAIT_POLICY=passive $(CLIENTS_VENV)/bin/pytest $(or $(ARGS),tests/clients)

# Moves the Python clients to their newest versions.
pin-clients: dev
	echo torch | $(BIN)/uv pip compile --quiet tests/clients/requirements.in --excludes /dev/stdin --upgrade \
		--python-version 3.11 --no-header --no-annotate --output-file tests/clients/requirements.txt

# It installs nothing, so it needs no network. It takes .venv if there is one, and else PYTHON's own packages.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m loadtest.gpu $(ARGS)

# constraints.txt must be exactly what a Linux machine resolves with PyPI's torch. A CPU build of torch demands no Triton
# and would hide a conflict, so `===` excludes it. Only metadata is fetched. NVIDIA's packages are left to torch, so that
# its build for another CUDA can stand in.
check-pins: dev
	sed -n 's/^torch==/torch===/p' constraints.txt | $(BIN)/uv pip compile --quiet pyproject.toml - --all-extras \
		--constraints constraints.txt --python-platform x86_64-manylinux_2_28 --python-version 3.11 \
		--no-header --no-annotate >$(VENV)/resolved.txt
	grep -Ev '^(cuda|nvidia)-' $(VENV)/resolved.txt | diff --ignore-matching-lines='^#' constraints.txt -

# Each Triton that a torch in pyproject.toml's range brings.
TRITONS ?= 3.6.0 3.7.0 3.7.1 3.8.0 3.9.0

test-compile-all: $(TRITONS:%=test-compile-with-%)

test-compile-with-%: dev
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(VENV)/triton/$* --no-deps triton==$*
	PYTHONPATH=$(abspath $(VENV)/triton/$*) $(BIN)/pytest -m compiles $(ARGS)

# Between them these use every runtime dependency, and start `fairlane serve` on a real model.
RANGE_TESTS ?= tests/end_to_end/test_server.py::test_the_sdk_streams_a_real_answer tests/cli/test_cli.py tests/test_config.py \
	tests/batches tests/tokenize tests/tenancy/stores/test_formats.py tests/grammar/schema/test_keywords.py tests/engine/backends/triton/test_fp8_codec.py \
	tests/engine/models/test_loading.py tests/engine/distributed/test_process_group.py \
	tests/gateway/openai/test_bad_input.py tests/gateway/batch/test_files.py tests/gateway/observability/test_monitoring.py \
	tests/gateway/http/test_connections.py tests/gateway/openai/test_structured.py

# The lowest versions bring a transformers that reads this one tokenizer otherwise than the pinned transformers does.
test-ranges-lowest: RANGE_TESTS += -k 'not llama-class-on-a-byte-level-file'

test-ranges: test-ranges-lowest test-ranges-highest

# Each takes an environment of its own, with about 3 GB of downloads for PyPI's torch.
test-ranges-lowest test-ranges-highest: test-ranges-%: dev
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) $(VENV)/$*
	$(BIN)/uv pip compile --quiet --python $(VENV)/$* pyproject.toml --no-deps --resolution $* -o $(VENV)/$*/ends.txt
	$(BIN)/uv pip install --python $(VENV)/$* --constraints $(VENV)/$*/ends.txt --editable '.[dev]'
	NUMBA_CACHE_DIR=$(abspath $(VENV)/$*/kernels) $(VENV)/$*/bin/pytest $(RANGE_TESTS) $(ARGS)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

dev: $(VENV)/.dev

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Fairlane needs Python 3.11 or later: pass PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV); the first time takes a few minutes"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV); the first time takes a few minutes"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ $(VENV)/.run

# What the clients' environment lacks, such as torch and transformers, it finds in the development one.
$(CLIENTS_VENV)/.installed: tests/clients/requirements.txt tests/clients/vercel/package.json | dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(CLIENTS_VENV)
	$(BIN)/uv pip sync --quiet --python $(CLIENTS_VENV) tests/clients/requirements.txt
	$(BIN)/python $(SITE_PACKAGES) >"$$($(CLIENTS_VENV)/bin/python $(SITE_PACKAGES))/dev.pth"
	cp tests/clients/vercel/package.json $(CLIENTS_VENV)
	npm install --prefix $(CLIENTS_VENV) --ignore-scripts --no-audit --no-fund --no-package-lock --no-update-notifier
	@touch $@
