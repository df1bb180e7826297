# Each target sets up .venv on first use. To use an environment of your own instead, install the
# package there with its `test` and `lint` extras and give its interpreter: make test PYTHON=python
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)
JOBS ?= auto
HAS_GPU = $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
CXX_FILES = $(shell find csrc tests benchmarks examples -name '*.cc' -o -name '*.h')
INCLUDES = $(shell $(PYTHON) -c 'import sysconfig, torch, triton, tvm_ffi.libinfo as info; \
	print("", sysconfig.get_path("include"), info.find_include_path(), \
	torch.__path__[0] + "/include", triton.__path__[0] + "/backends/nvidia/include", \
	sep=" -isystem ")')
# The folders of the engines' headers. Without one, that adapter is neither checked nor tested.
INCLUDES += $(addprefix -isystem ,$(ONNXRUNTIME_INCLUDE_DIR) $(TENSORRT_INCLUDE_DIR))
UNCHECKED = $(if $(ONNXRUNTIME_INCLUDE_DIR),,csrc/engines/onnxruntime.cc) \
	$(if $(TENSORRT_INCLUDE_DIR),,csrc/engines/tensorrt.cc)

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
export CUBIN_LAUNCHER_BUILD_DIR ?= $(CURDIR)/build

.PHONY: demo test lint benchmark

demo: $(SETUP)
	$(PYTHON) examples/triton_square.py
	$(PYTHON) examples/cuda_sigmoid.py

test: $(SETUP)
	$(PYTHON) -m pytest -q -n $(JOBS)
	@if $(HAS_GPU); then $(PYTHON) -m pytest -q -n $(JOBS) --gpu; \
	else echo "No GPU here, so tests/gpu was left out."; fi

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(shell command -v $(PYTHON)))clang-format --dry-run -Werror $(CXX_FILES)
	printf '#include "%s"\n' $(filter-out $(UNCHECKED),$(wildcard csrc/*.cc csrc/*/*.cc)) \
		benchmarks/unchecked_shim.cc | \
		$(CXX) -std=c++20 -fsyntax-only -Wall -Wextra -Werror $(INCLUDES) -xc++ -

benchmark: $(SETUP)
	$(if $(SETUP),.venv/bin/pip install --quiet --editable '.[benchmark]')
	$(PYTHON) benchmarks/run.py $(BENCHMARKS)

# The torch that the tests are run with. Its CUDA builds pin their own Triton and NVRTC.
.venv/ready: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install --quiet torch==2.13.0 onnxruntime --editable '.[cu13,test,lint]' dllist psutil
	.venv/bin/pip install --quiet --no-deps torch-tensorrt==2.13.0  # Its converters need no builder.
	touch $@
