# Each target sets up .venv on first use. To use an environment of your own instead, install the
# package there with its `test` and `lint` extras and give its interpreter: make test PYTHON=python
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)
JOBS ?= auto
HAS_GPU = $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
CXX_FILES = $(shell find csrc tests benchmarks examples -name '*.cc' -o -name '*.h')
INCLUDES = $(shell $(PYTHON) -c 'import triton, tvm_ffi.libinfo as info; \
	from cubin_launcher.compat.installation import python_headers, torch_headers; \
	print("", python_headers(), info.find_include_path(), torch_headers(), \
	triton.__path__[0] + "/backends/nvidia/include", sep=" -isystem ")')
# The folders of the engines' headers. Without one, that adapter is neither checked nor tested.
INCLUDES += $(addprefix -isystem ,$(ONNXRUNTIME_INCLUDE_DIR) $(TENSORRT_INCLUDE_DIR))
UNCHECKED = $(if $(ONNXRUNTIME_INCLUDE_DIR),,csrc/engines/onnxruntime.cc) \
	$(if $(TENSORRT_INCLUDE_DIR),,csrc/engines/tensorrt.cc)
CHECK_CXX = $(CXX) -std=c++20 -fsyntax-only -Wall -Wextra -Werror $(INCLUDES) -xc++ -

tests = $(foreach name,$(1),$(or \
	$(filter-out tests/gpu/%,$(wildcard tests/test_$(name).py tests/*/test_$(name).py)),\
	$(error No file test_$(name).py under tests. Correct the name in the Makefile)))

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
export CUBIN_LAUNCHER_BUILD_DIR ?= $(CURDIR)/build

.PHONY: demo test check resolve lint sanitize sanitize-address sanitize-thread sanitize-gpu benchmark

demo: $(SETUP)
	$(PYTHON) examples/triton_square.py
	$(PYTHON) examples/cuda_sigmoid.py

test: $(SETUP)
	$(PYTHON) -m pytest -q -n $(JOBS)
	@if $(HAS_GPU); then $(PYTHON) -m pytest -q -n $(JOBS) --gpu; \
	else echo "No GPU here, so tests/gpu was left out."; fi

# The tests that start few processes and wait for no large compile.
QUICK_TESTS = $(call tests,structure formats jit refusals results hooks freeing differential \
	custom_ops python_numbers expressions cuda_launch triton_launch triton_writes argument_faults \
	memory_kinds graphs autotune library_calls library_ranges torch_empty jax reads stores weak_references modules \
	real_calls gradients patch)

check: lint
	$(PYTHON) -m pytest -q -n $(JOBS) $(QUICK_TESTS)

# Other versions of Python and of the dependencies. .ci/environment says which.
ENVIRONMENTS ?= build/environments
OTHER_VERSIONS = test-oldest test-newest test-vllm test-sglang
TRACER_TESTS = $(call tests,jit hooks refusals differential results fusion interrupts installation \
	bytecode reads stores weak_references changing_state modules real_calls unusual_wrappers finishing replays gradients switch patch \
	compiled_kernels warm_up freeze)
test-oldest: TESTS = $(TRACER_TESTS) $(call tests,compile triton_launch autotune corpus formats)
test-newest: TESTS = $(TRACER_TESTS)
test-vllm test-sglang: TESTS = tests

.PHONY: $(OTHER_VERSIONS) test-carried-library
$(OTHER_VERSIONS): OTHER = $(ENVIRONMENTS)/$*/bin/python
$(OTHER_VERSIONS): export PYTHONPATH := $(PYTHONPATH):$(CURDIR)/tests:$(CURDIR)/benchmarks
$(OTHER_VERSIONS): test-%: $(ENVIRONMENTS)/%/ready $(SETUP)
	$(OTHER) -m cubin_launcher doctor
	$(MAKE) demo PYTHON=$(OTHER)
	$(OTHER) tests/helpers/quick_start.py
	$(OTHER) -m pytest -q -n $(JOBS) $(TESTS)

# Each way between the oldest tvm-ffi and the newest, which .venv has.
CARRY = -m pytest -q tests/library/test_library_releases.py -k another_release
test-carried-library: $(ENVIRONMENTS)/oldest/ready $(SETUP)
	OTHER_PYTHON=$(<D)/bin/python $(PYTHON) $(CARRY)
	OTHER_PYTHON=$(PYTHON) $(<D)/bin/python $(CARRY)

$(ENVIRONMENTS)/%/ready: pyproject.toml .ci/environment
	.ci/environment $* $(@D)

resolve: $(ENVIRONMENTS)/newest/ready
	for what in extras vllm sglang; do \
		$(<D)/bin/python .ci/resolve.py $$what >/dev/null || exit; done

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(shell command -v $(PYTHON)))clang-format --dry-run -Werror $(CXX_FILES)
	printf '#include "%s"\n' $(filter-out $(UNCHECKED) csrc/wheel/%,$(wildcard csrc/*.cc csrc/*/*.cc)) \
		benchmarks/unchecked_shim.cc | $(CHECK_CXX)
	printf '#include "%s"\n' $(wildcard csrc/wheel/*.cc) | $(CHECK_CXX) -DPy_LIMITED_API=0x030A0000

# Each has a shim of its own, since the compiler's command is in the key. A sanitizer's dlopen
# ignores its caller's rpath, by which NVRTC finds its other half.
RUNTIME_TESTS = $(call tests,runtime cuda_launch triton_launch expressions graphs library_calls \
	argument_faults driver_faults formats reads stores weak_references real_calls gradients freeze)
NVRTC = $(shell $(PYTHON) -c 'from cuda.pathfinder import load_nvidia_dynamic_lib as load; \
	print(load("nvrtc").abs_path)')
sanitized = LD_LIBRARY_PATH=$(dir $(NVRTC)) \
	LD_PRELOAD="$$($(CXX) -print-file-name=$(2)) $$($(CXX) -print-file-name=libstdc++.so)" \
	CXX="$(CXX) -fsanitize=$(1) -fno-sanitize-recover=all -g1" \
	$(PYTHON) -m pytest -q --capture=sys -p no:cacheprovider -k 'not allocates_nothing'

sanitize: $(SETUP)
	$(MAKE) -j2 --output-sync sanitize-address sanitize-thread

# Python and torch free little at exit. The tests count what the driver holds instead.
sanitize-address: $(SETUP)
	ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0 \
		$(call sanitized,address -fsanitize=undefined,libasan.so) $(RUNTIME_TESTS) tests/library/test_mutations.py

# When a library's thread-local variables happen to start 16 bytes into a page, GCC 12's sanitizer
# reads their extent from the neighbouring allocation, and may crash. It need not watch for them:
# glibc gets their memory from malloc, which it watches already.
sanitize-thread: $(SETUP)
	TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1:intercept_tls_get_addr=0 \
		$(call sanitized,thread,libtsan.so) $(RUNTIME_TESTS)

# With torch's cache off, each tensor is an allocation whose bounds the sanitizer knows.
sanitize-gpu: $(SETUP)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
		--target-processes all $(PYTHON) -m pytest -q -n $(JOBS) --gpu -m memcheck

benchmark: $(SETUP)
	$(if $(SETUP),.venv/bin/pip install --quiet --editable '.[benchmark]')
	$(PYTHON) benchmarks/run.py $(BENCHMARKS)

# The torch that the tests are run with. Its CUDA builds pin their own Triton and NVRTC.
.venv/ready: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install --quiet torch==2.13.0 onnxruntime --editable '.[cu13,test,lint]' dllist psutil
	.venv/bin/pip install --quiet --no-deps torch-tensorrt==2.13.0  # Its converters need no builder.
	touch $@
