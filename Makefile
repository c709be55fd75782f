PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
TORCH_TOOLKIT := cuda-toolkit[cudart,nvjitlink,nvrtc]==13.0.3

.PHONY: demo test test-cuda-13.0 test-arm stress lint bench bench-avx2 bench-kept clean

demo: .venv/demo-ready
	$(BIN)/rnnfast demo

# Workers share the cores, so a thread that spins while it waits only holds up another.
test: .venv/test-ready
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The CUDA tests on the compiler that a CUDA build of torch brings. `make test` has the newest.
test-cuda-13.0: build/cuda-13.0/ready
	build/cuda-13.0/bin/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal tests/cuda $(ARGS)

# The CPU kernels' tests, with the kernels compiled and run by an ARM Python. It needs qemu-aarch64 and micromamba.
ON_ARM := $(BIN)/python -m pytest -p tests.arm.plugin --arm-prefix=build/arm
test-arm: .venv/test-ready build/arm/ready
	$(ON_ARM) tests/cpu/test_arithmetic.py tests/cpu/test_attention.py tests/cpu/test_frozen.py -k "arithmetic or int8 or 16_bit or any_division or matches_float64"
	$(ON_ARM) tests/cpu/test_schedule.py tests/serve/test_freeze.py tests/test_options.py -k "planned or built_in_cells or (every_form and lstm and not slstm) or same_mask"
	$(ON_ARM) --arm-cpu=cortex-a72 tests/cpu/test_frozen.py -k int8_is_exact

stress: .venv/test-ready
	RNNFAST_TEST_CASES=10000 $(BIN)/python -m pytest --numprocesses auto tests/cpu/test_differential.py tests/cpu/test_histories.py

lint: .venv/test-ready
	mkdir -p build/mypy && ln -sfn ../../kernels build/mypy/rnnfast_kernels
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/mypy $(BIN)/lint-imports --no-cache

bench: .venv/bench-ready
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-avx2: .venv/test-ready
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 \
	MKL_ENABLE_INSTRUCTIONS=AVX2 OPENBLAS_CORETYPE=Haswell $(BIN)/python -m benchmarks.run layers $(ARGS)

bench-kept: .venv/test-ready
	MALLOC_MMAP_THRESHOLD_=2000000000 MALLOC_TRIM_THRESHOLD_=2000000000 \
	$(BIN)/python -m benchmarks.run layers forecaster $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(INSTALL) ".[demo]"
	touch $@

# The CUDA compiler runs without a GPU: the tests execute its PTX in an emulator.
.venv/test-ready: pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(INSTALL) ".[demo,cu13,keras,test,lint]"
	touch $@

.venv/bench-ready: .venv/test-ready
	$(INSTALL) ".[bench]"
	touch $@

build/arm/ready:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --platform linux-aarch64 --channel conda-forge numba sysroot_linux-aarch64
	touch $@

# In two steps, as for someone who already has torch: pip keeps an installed package unless an extra rules it out.
build/cuda-13.0/ready: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet "$(TORCH_TOOLKIT)" cuda-bindings==13.0.3
	$(@D)/bin/python -m pip install --quiet "$(TORCH_TOOLKIT)" --constraint constraints.txt --editable ".[cu13,test]"
	touch $@
