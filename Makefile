# Each target installs what it needs first: system packages, and Python packages into $(VENV).

VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
# A unity build is quicker from scratch, and slower after an edit.
UNITY ?= OFF

export VENV
export PYTHONPATH := $(CURDIR)/python:$(CURDIR)/compat

RUN := "$(VENV)/bin/python"
CONFIGURE := cmake -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$(abspath $(VENV))/bin/python"
NINJA := ninja -j $(JOBS)
# The first of these programs that is installed.
first = $(firstword $(foreach name,$(1),$(shell command -v $(name))))
CLANG_FORMAT = $(call first,clang-format-19 clang-format)
CLANG_TIDY = $(call first,clang-tidy-22 clang-tidy-21 clang-tidy-20 clang-tidy)
sources = git ls-files --cached --others --exclude-standard $(1)

.NOTPARALLEL:
.PHONY: help build demo test test-all test-sanitizers test-debug test-llvm test-package wheels \
  gpu-kit lint format bench clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

setup-%:
	@scripts/setup.sh $*

build: setup-build ## Build the extension, so that .venv/bin/python can import quickmatch
	@$(CONFIGURE) -B $(BUILD) -DQUICKMATCH_UNITY=$(UNITY)
	$(NINJA) -C $(BUILD) bridges

demo: setup-demo build ## Train a small transformer beside eager; TEXT=file trains on your own text
	$(RUN) examples/train_transformer.py $(if $(TEXT),"$(TEXT)")

test: setup-test build ## Run the core's tests and the quick Python tests
	$(NINJA) -C $(BUILD) core_tests
	XDG_CACHE_HOME="$(abspath $(BUILD))/cache" $(BUILD)/core_tests --gtest_brief=1
	$(RUN) -m pytest -q

test-all: setup-test-all test test-sanitizers test-debug test-llvm test-package ## All of these, and the long sweeps
	QUICKMATCH_CACHE_MB=0 FUZZ_COUNT=5000 $(BUILD)/core_tests --gtest_brief=1
	$(RUN) -m pytest -q -m slow

test-sanitizers: setup-test ## Run the core's tests under ASan with UBSan, and under TSan
	$(call sanitize,asan,address$(comma)undefined)
	$(call sanitize,tsan,thread)

comma := ,
define sanitize
@$(CONFIGURE) -B $(BUILD)/$(1) -DCMAKE_BUILD_TYPE=Debug -DQUICKMATCH_PYTHON=OFF -DQUICKMATCH_SANITIZE=$(2)
$(NINJA) -C $(BUILD)/$(1) core_tests
XDG_CACHE_HOME="$(abspath $(BUILD))/$(1)/cache" $(BUILD)/$(1)/core_tests --gtest_brief=1
endef

DEBUG_PATH = $(abspath $(BUILD))/debug/python
test-debug: setup-test ## Check that a Debug build prints tensors and trains
	@$(CONFIGURE) -B $(BUILD)/debug -DCMAKE_BUILD_TYPE=Debug \
	  -DQUICKMATCH_PACKAGE_DIR="$(DEBUG_PATH)/quickmatch"
	$(NINJA) -C $(BUILD)/debug bridges
	tar -C python --exclude='*.so' -c quickmatch quickmatch_autoload | tar -C "$(DEBUG_PATH)" -x
	PYTHONPATH="$(DEBUG_PATH)" $(RUN) scripts/smoke_test.py "$(DEBUG_PATH)"

test-llvm: setup-test ## Run the core's tests on each later LLVM that the build accepts
	for version in 20 21 22; do \
	  llvm="$(abspath $(BUILD))/llvm$$version"; \
	  micromamba create -qy -p "$$llvm/env" --override-channels -c conda-forge llvmdev=$$version zlib && \
	  $(CONFIGURE) -B "$$llvm" -DQUICKMATCH_PYTHON=OFF -DLLVM_CONFIG="$$llvm/env/bin/llvm-config" && \
	  $(NINJA) -C "$$llvm" core_tests && \
	  XDG_CACHE_HOME="$$llvm/cache" "$$llvm/core_tests" --gtest_brief=1 || exit; \
	done

test-package: wheels ## Install the wheels beside each release of torch, and the last commit by its URL
	$(RUN) scripts/test_package.py $(ARGS)

wheels: setup-wheels ## Build manylinux wheels into dist/; this needs micromamba
	$(RUN) scripts/build_wheels.py --work $(BUILD)/wheels

gpu-kit: setup-wheels ## Pack build/gpu-kit, which tests and times CUDA on a machine with no network
	$(RUN) scripts/gpu_kit/pack.py $(BUILD)

lint: setup-lint ## Run clang-format, ruff, mypy, the check of the layers and clang-tidy
	$(call sources,'*.h' '*.cpp') | xargs $(CLANG_FORMAT) --dry-run --Werror
	$(RUN) -m ruff format --check --quiet
	$(RUN) -m ruff check --quiet
	$(RUN) -m mypy
	$(RUN) scripts/check_layers.py
	@$(CONFIGURE) -B $(BUILD)
	$(call sources,'*.cpp') | xargs $(RUN) scripts/tidy.py $(CLANG_TIDY) $(BUILD) $(JOBS)

format: setup-lint ## Format the C++ and the Python
	$(call sources,'*.h' '*.cpp') | xargs $(CLANG_FORMAT) -i
	$(RUN) -m ruff check --quiet --select I --fix
	$(RUN) -m ruff format --quiet

bench: setup-bench build ## Time beside eager and other engines; ARGS=--help has options
	$(RUN) -m bench $(ARGS)
	$(if $(ARGS),,for part in generation precision ops shapes many_cores sweep loops distributed sharding; do $(RUN) -m bench.$$part || exit; done)

clean: ## Remove what was built, but not the environment
	rm -rf $(BUILD) python/*/*.so python/quickmatch/_lib
