# Each target builds the environment that it needs, from the pinned lists in requirements/.
PYTHON ?= python3.11
PYTEST_FLAGS ?= -q
# Tests run side by side, so each gets one thread.
TEST_ENV = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
TESTS = $(TEST_ENV) .venv/bin/pytest -n 2 --dist worksteal $(PYTEST_FLAGS)
# Much of the tests' time is XLA's compiling, which is far quicker without LLVM's passes and,
# on JAX, without the fusion emitters.
UNOPTIMIZED = XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1" \
	OPTIFRAME_TEST_JAX_FLAGS=--xla_cpu_use_fusion_emitters=false
# Those can change the rounding, so `test-long` runs these with them.
ROUNDING = (keras or jax) and (float32 or test_halves or bit_for_bit)
# The installs compile nothing, so each module is compiled on its first import, and must be kept.
unexport PYTHONDONTWRITEBYTECODE
# For the GPU targets: a Python whose torch and JAX see the GPU, and wheels of what else it lacks.
GPU_PYTHON ?= python3
WHEELS ?= .whl
GPU_PLATFORM ?= cuda

.PHONY: demo docs docs-serve environments test test-all test-long lint test-legacy test-hosts test-oldest test-triton \
	test-legacy-hosts wheels gpu-environment test-gpu bench bench-gpu

demo: .venv/.demo
	.venv/bin/optiframe diff examples/port.py:original examples/port.py:port || test $$? = 1
	.venv/bin/optiframe parity ranger

# Zensical checks only the links between pages, so lychee follows every link in the result.
docs: .venv-docs/.installed
	.venv-docs/bin/python docs/assemble.py
	PATH="$(CURDIR)/.venv-docs/bin:$$PATH" zensical build --clean --strict
	.venv-docs/bin/lychee --offline --include-fragments --no-progress \
		--root-dir "$(CURDIR)/build/site" "build/site/**/*.html"

# A browser runs the search only for a site that comes from a server.
docs-serve: docs
	.venv-docs/bin/python -m http.server --bind 127.0.0.1 --directory build/site

environments: .venv/.installed .venv-legacy/.installed .venv-triton/.installed .venv-hosts/.installed \
	.venv-oldest/.installed .venv-docs/.installed

test: .venv/.installed
	$(UNOPTIMIZED) $(TESTS) -m "not long"

# TensorFlow never unmaps what XLA has compiled, and Linux allows a process 65,530 maps. So with
# every combination, the long tests run in three parts.
LONG_TESTS = $(UNOPTIMIZED) $(TESTS) -m long -k "not ($(ROUNDING))"

test-long: .venv/.installed
ifdef OPTIFRAME_TEST_EXHAUSTIVE
	$(LONG_TESTS) tests/conformance tests/dialects
	$(LONG_TESTS) tests/parity
	$(LONG_TESTS) --ignore tests/conformance --ignore tests/dialects --ignore tests/parity
else
	$(LONG_TESTS)
endif
	$(TESTS) -k "$(ROUNDING)"

# Every combination, where the other targets take a selection.
test-all:
	OPTIFRAME_TEST_EXHAUSTIVE=1 $(MAKE) --keep-going test test-long test-legacy test-hosts \
		test-legacy-hosts test-oldest test-triton

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-legacy: .venv-legacy/.installed
	OPTIFRAME_TEST_BACKENDS=numpy,keras .venv-legacy/bin/pytest tests/legacy \
		tests/conformance/test_life.py tests/backends/keras/test_attributes.py $(PYTEST_FLAGS)
	OPTIFRAME_TEST_BACKENDS=numpy,keras .venv-legacy/bin/pytest tests/backends/keras/test_callback.py \
		-k keras2 $(PYTEST_FLAGS)

test-hosts: .venv-hosts/.installed
	$(TEST_ENV) .venv-hosts/bin/python -m pytest -n 2 --dist worksteal tests/hosts $(PYTEST_FLAGS)

test-legacy-hosts: .venv-legacy/.installed
	OPTIFRAME_TEST_BACKENDS=numpy,keras .venv-legacy/bin/pytest tests/legacy_hosts $(PYTEST_FLAGS)

OLDEST = tests/backends/jax/test_drop_in.py tests/backends/jax/test_distributed.py \
	tests/backends/jax/test_half_precision.py tests/backends/keras/test_drop_in.py \
	tests/dialects/test_keras.py tests/dialects/test_optax.py
# Keras 3.10 has another Muon, and no ScheduleFreeAdamW. optax 0.2.7 has another Yogi, and
# fewer keywords.
ONLY_LATER = newer- or test_keras and (muon or schedule_free or schedulefree or cannot_be_read)

test-oldest: .venv/.installed .venv-oldest/.installed
	PYTHONPATH=$(CURDIR)/.venv-oldest $(UNOPTIMIZED) $(TESTS) $(OLDEST) -k "not ($(ONLY_LATER))"

TRITON_TESTS = OPTIFRAME_TEST_BACKENDS=numpy,torch $(TEST_ENV) \
	.venv-triton/bin/pytest -n 2 --dist worksteal $(PYTEST_FLAGS)

# The interpreter computes with NumPy, which warns of the NaNs in lanes that are masked off.
test-triton: .venv-triton/.installed
	$(TRITON_TESTS) tests/gpu/test_compile.py
	TRITON_INTERPRET=1 $(TRITON_TESTS) -W ignore::RuntimeWarning tests/gpu tests/conformance \
		--ignore tests/gpu/test_compile.py -k "gpu or as_on_a_device"

# For a GPU machine with another Python or processor, pass pip's flags for it in WHEEL_FLAGS.
wheels:
	$(GPU_PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $(WHEELS) \
		$(WHEEL_FLAGS) -r requirements/gpu.txt -c requirements/main.txt

# The checkout comes first on the path, so it is what runs, whatever is installed.
ON_GPU = PYTHONPATH="$(CURDIR):$(CURDIR)/backends:$(CURDIR)/.venv-gpu$${PYTHONPATH:+:$$PYTHONPATH}" \
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(GPU_PYTHON)

gpu-environment:
	$(GPU_PYTHON) tests/cuda/prepare.py $(WHEELS) .venv-gpu
	$(ON_GPU) tests/cuda/require_gpu.py

GPU_TESTS ?= tests/cuda tests/gpu tests/conformance tests/backends/torch/test_recurrent.py \
	tests/backends/jax/test_without_a_cpu.py tests/backends/jax/test_as_on_a_gpu.py
# The other targets run these, which would not use the GPU.
ON_THE_HOST = conformance and (numpy or cells or without_llvmlite or as_on_a_device)

test-gpu: gpu-environment
	JAX_PLATFORMS=$(GPU_PLATFORM) OPTIFRAME_TEST_DEVICE=cuda OPTIFRAME_TEST_BACKENDS=numpy,torch,jax \
		$(TEST_ENV) $(ON_GPU) -m pytest -n logical --maxprocesses 14 --dist worksteal \
		$(PYTEST_FLAGS) $(GPU_TESTS) --ignore tests/gpu/test_compile.py -m "not long" \
		-k "not ($(ON_THE_HOST))"

bench: .venv-hosts/.installed .venv-bench/.installed
	PYTHONPATH=$(CURDIR)/.venv-bench .venv-hosts/bin/python benchmarks/run.py $(BENCH)

bench-gpu: gpu-environment
	$(ON_GPU) benchmarks/run.py torch_gpu jax_gpu

# Compiling every module takes longer than installing it, and the tests import few of them.
define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile -r $< $(1)
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@
endef

# TensorFlow is half of the whole, so the demo leaves it to the tests.
.venv/.demo: requirements/demo.txt requirements/main.txt pyproject.toml
	$(call install,-c requirements/main.txt)

.venv/.installed: requirements/main.txt pyproject.toml
	$(install)

.venv-legacy/.installed: requirements/legacy.txt pyproject.toml
	$(install)

.venv-triton/.installed: requirements/triton.txt pyproject.toml
	$(install)

.venv-docs/.installed: requirements/docs.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile -r $<
	touch $@

# It adds to .venv, whose packages and compiled modules it shares.
PACKAGES = -c "import sysconfig; print(sysconfig.get_path('purelib'))"

.venv-hosts/.installed: requirements/hosts.txt pyproject.toml | .venv/.installed
	$(install)
	.venv/bin/python $(PACKAGES) > "$$($(@D)/bin/python $(PACKAGES))/main.pth"

.venv-oldest/.installed .venv-bench/.installed: .venv-%/.installed: requirements/%.txt | .venv/.installed
	rm -rf $(@D)
	.venv/bin/pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	touch $@
