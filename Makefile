# Every target sets up what it needs in .venv. Pass PYTHON=python3 to use an environment as it is instead.

BASE_PYTHON ?= python3
PARTS ?= tests ptx memcheck racecheck benchmarks

ALL_PARTS := tests ptx memcheck racecheck benchmarks
OUTCOMES := build/gpu-check
TOKENIZER_TESTS := tests/tasks tests/cli tests/checkpoint/test_damaged.py tests/foreign/test_gguf_tokenizer.py
# Among those, the slow ones whose subject is not the tokenizer.
SLOW_TESTS := ten_times_the_lines or is_faithful or test_real_experts or test_logits or stays_near_float32
PTX_SOURCES := csrc warpnet tests setup.py build_backend.py pyproject.toml README.md LICENSE
PTX_PYTHON = $(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON))
PYTEST = $(PYTHON) -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
OLD_TOKENIZERS := build/tokenizers-0
HAS_NVCC := $(shell PATH="$$CUDA_HOME/bin:$$CUDA_PATH/bin:$$PATH:/usr/local/cuda/bin" command -v nvcc)
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU ')
CUDA_12 := $(if $(HAS_NVCC),$(shell "$(HAS_NVCC)" --version | grep -q "release 12" && echo 12))
CUDA_EXTRA := $(if $(HAS_GPU),cuda$(CUDA_12))

ifeq ($(origin PYTHON),command line)
BASE_PYTHON := $(PYTHON)
BENCH_PYTHON := $(PYTHON)
else
PYTHON := .venv/bin/python
# The benchmarks' peers pin an older tokenizers, so they get an environment of their own.
BENCH_PYTHON := .venv-bench/bin/python
BASE_SETUP := .venv/has-base$(CUDA_EXTRA:%=-%)
DEV_SETUP := .venv/has-dev
BENCH_SETUP := .venv-bench/has-bench
KERNELS := kernels
endif

# Where the benchmarks find tokenizers 1.x, which needs Python 3.11. Empty leaves out the rows that use it.
TOKENIZERS_PATH ?= $(shell $(BASE_PYTHON) -c 'import sys; sys.version_info < (3, 11) or print("build/tokenizers-1")')

.NOTPARALLEL:
.PHONY: help demo test lint kernels cpu-check gpu-check $(ALL_PARTS:%=gpu-check-%) clean

help:
	@echo 'make demo       run a semantic search, on the GPU if there is one (QUERY="..." asks your own question)'
	@echo 'make test       compile the kernels (for a GPU too if nvcc is there), then run the linters and pytest'
	@echo 'make lint       run ruff, mypy and import-linter'
	@echo 'make kernels    compile what has changed in csrc/'
	@echo 'make cpu-check  run the CPU kernels under the sanitizers, and their NEON build under qemu'
	@echo 'make gpu-check  on a GPU, run PARTS="$(ALL_PARTS)"; outcomes go to $(OUTCOMES)/'
	@echo 'make clean      remove the environments and all that was built'

demo: override export QUERY := $(value QUERY)
demo: $(BASE_SETUP) $(if $(HAS_GPU),$(KERNELS))
	PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) examples/semantic_search.py $(if $(QUERY),-- "$$QUERY")

# Only where it can pass: older compilers serialise the wgmma of attention, and a build for a Blackwell card spills.
ifneq ($(and $(if $(HAS_GPU),,yes),$(HAS_NVCC)),)
test: export WARPNET_STRICT_BUILD ?= $(shell "$(HAS_NVCC)" --version | grep -c "release 13")
endif
# The first pass gives each process one thread, since idle threads spin on cores that the other processes need.
test: lint $(KERNELS) $(OLD_TOKENIZERS)/installed
	OPENBLAS_NUM_THREADS=1 $(PYTEST)
	PYTHONPATH="$(CURDIR)/$(OLD_TOKENIZERS)" $(PYTEST) $(TOKENIZER_TESTS) -k "not ($(SLOW_TESTS))"

lint: $(DEV_SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy warpnet
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info >= (3, 11))' && echo "import-linter needs Python 3.11: skipped" \
		|| $(PYTHON) -c 'from importlinter.cli import lint_imports_command as main; main()' --no-cache

# Always run: setup.py knows which objects are stale, and takes a moment when none is.
kernels: $(BASE_SETUP)
	$(PYTHON) setup.py --quiet build_ext --inplace

cpu-check:
	bash tests/native/check.sh

# A part that fails does not stop the next, so that the benchmarks can report each outcome.
gpu-check: $(DEV_SETUP) $(KERNELS)
	$(if $(filter-out $(ALL_PARTS),$(or $(PARTS),nothing)),$(error PARTS must name some of: $(ALL_PARTS)))
	@mkdir -p $(OUTCOMES)
	@$(MAKE) --no-print-directory --keep-going $(addprefix gpu-check-,$(filter $(PARTS),$(ALL_PARTS)))

gpu-check-tests:
	@rm -f $(OUTCOMES)/tests.xml
	$(PYTHON) -m pytest -m gpu --require-gpu --junitxml=$(OUTCOMES)/tests.xml

# A copy of the checkout, built for sm_80 alone. On a newer card the driver compiles its PTX, as it does on Blackwell.
gpu-check-ptx:
	@mkdir -p build/ptx && cd build/ptx && rm -rf $(PTX_SOURCES) && cd $(CURDIR) && cp -r $(PTX_SOURCES) build/ptx
	cd build/ptx && WARPNET_CUDA_ARCHS=80 $(PTX_PYTHON) setup.py --quiet build_ext --inplace
	cd build/ptx && $(PTX_PYTHON) -m pytest -m gpu --require-gpu tests/ops tests/models

gpu-check-memcheck gpu-check-racecheck: gpu-check-%:
	@rm -f $(OUTCOMES)/$*.log
	compute-sanitizer --tool $* --error-exitcode 1 --log-file $(OUTCOMES)/$*.log $(PYTHON) -m tests.cuda.small_shapes \
		|| { echo "$* FAILED with status $$?" >> $(OUTCOMES)/$*.log; tail -n 40 $(OUTCOMES)/$*.log; exit 1; }
	@tail -n 1 $(OUTCOMES)/$*.log

gpu-check-benchmarks: $(BENCH_SETUP) $(TOKENIZERS_PATH:%=%/tokenizers)
	$(BENCH_PYTHON) -m benchmarks $(TOKENIZERS_PATH:%=--tokenizers-path %)

# Installing compiles only the CPU's kernels; the `kernels` target does the rest, and shows its progress.
INSTALL = WARPNET_CUDA_ARCHS=none $(@D)/bin/python -m pip install --quiet --disable-pip-version-check

.venv/created .venv-bench/created:
	$(BASE_PYTHON) -m venv $(@D)
	@touch $@

.venv/has-base .venv/has-base-cuda .venv/has-base-cuda12: .venv/created pyproject.toml
	$(INSTALL) "setuptools>=77" "pybind11>=2.12" --editable ".$(CUDA_EXTRA:%=[%])"
	$(@D)/bin/python build_backend.py > $(@D)/toolkit.txt
	! grep -q . $(@D)/toolkit.txt || $(INSTALL) --requirement $(@D)/toolkit.txt
	@touch $@

.venv/has-dev: $(BASE_SETUP)
	$(INSTALL) "tokenizers>=1; python_version >= '3.11'" --editable ".[dev,ray,serve]"
	@touch $@

.venv-bench/has-bench: .venv-bench/created pyproject.toml
	$(INSTALL) --editable ".[bench,$(or $(CUDA_EXTRA),cuda),serve]"
	@touch $@

# transformers holds tokenizers at 0.2x, whose API differs from 1.x's. First on PYTHONPATH, this copy wins.
$(OLD_TOKENIZERS)/installed: | $(DEV_SETUP)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(@D) "tokenizers>=0.21,<1"
	@touch $@

$(TOKENIZERS_PATH)/tokenizers: | $(BENCH_SETUP)
	$(BENCH_PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps --target $(@D) "tokenizers>=1"

clean:
	rm -rf .venv .venv-bench .venv-nvcc build dist warpnet.egg-info warpnet/_cpu*.so warpnet/_kernels*.so .mypy_cache .pytest_cache .ruff_cache
