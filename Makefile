# Each target sets up what it needs, in .venv.
VENV ?= .venv
PYTHON = $(VENV)/bin/python
# Reuse the Python of an existing environment, unless BASE_PYTHON is given on the command line.
BASE_PYTHON ?= $(shell test -f $(VENV)/installed && $(PYTHON) -c '' 2>/dev/null && echo $(PYTHON) || echo python3)
CLIENTS ?= .venv-clients
CUDA_HOST ?= .venv-cuda-host
ROUNDS ?= 5
FUZZ_SECONDS ?= 600
NATIVE = $(shell find gluon_mp/_native tests/native -name '*.cc' -o -name '*.h')
STAND_IN = $(wildcard tests/cuda_host/stand_in/*)
JOBS ?= -n auto --maxprocesses 4 --dist worksteal
TESTS ?=
PYTHONS ?= 3.10 3.12 3.14
# The core does not depend on Python's version, so all environments share its objects.
COMPILE = GLUON_MP_REQUIRE_NATIVE=1 $(PYTHON) setup.py --quiet build_ext --inplace --build-temp build/objects
UNLESS_COMPILED = $(if $(wildcard gluon_mp/_native/*.so),,always)

.PHONY: demo test lint test-builds test-emulated test-sanitizers test-onednn-bf16 test-horovod
.PHONY: test-clients test-cuda-host test-pythons wheel fuzz sweep benchmark clean always

demo: $(VENV)/core
	$(PYTHON) examples/imagenet/train_imagenet.py --amp --auto-layout --save-dir runs/demo

test: $(VENV)/core
	$(PYTHON) -m pytest -q $(JOBS) $(TESTS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	@# mypy names a package after its folder, so it reads examples/ through a link.
	mkdir -p build/mypy && ln -sfn ../../examples build/mypy/gluon_mp_examples
	MYPYPATH=build/mypy $(VENV)/bin/mypy -p gluon_mp_examples
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run -Werror $(NATIVE) $(STAND_IN)

test-builds: $(VENV)/cores
	tools/test_builds.sh $(PYTHON) $(JOBS)

test-emulated: $(VENV)/installed
	tools/test_emulated.sh $(PYTHON) avx512_core
	tools/test_emulated.sh $(PYTHON) avx512_bf16

test-clients: $(VENV)/core $(CLIENTS)/installed
	$(CLIENTS)/bin/python -m pytest -q -rs tests/clients

test-cuda-host: $(VENV)/core build/cuda-host/libstand_in.so
	LD_LIBRARY_PATH=$(CURDIR)/build/cuda-host CUDA_STAND_IN_LOG=$(CURDIR)/build/cuda-host/log \
		$(CUDA_HOST)/bin/python -m pytest -q -rs $(or $(TESTS),tests/cuda_host)

test-pythons: $(VENV)/core
	MAKE='$(MAKE)' tools/test_pythons.sh $(PYTHON) $(PYTHONS)

test-sanitizers: $(VENV)/core
	tools/test_sanitizers.sh $(PYTHON)

test-onednn-bf16: $(VENV)/core
	tools/test_onednn_bf16.sh $(PYTHON)

test-horovod: $(VENV)/core
	tools/test_horovod.sh $(PYTHON)

wheel:
	tools/build_wheel.sh $(BASE_PYTHON)

fuzz: $(VENV)/core
	$(PYTHON) -m tests.fuzz --seconds $(FUZZ_SECONDS) $(if $(SEED),--seed $(SEED))

sweep: $(VENV)/core
	$(PYTHON) -m tests.families

benchmark: $(VENV)/core $(CLIENTS)/installed
	$(PYTHON) benchmarks/steps.py --rounds $(ROUNDS) --patience 120 --no-compile --update-manual \
		--clients-python $(CLIENTS)/bin/python $(if $(TORCH_PYTHON),--torch-python $(TORCH_PYTHON)) \
		$(if $(OPENVINO_PYTHON),--openvino-python $(OPENVINO_PYTHON)) $(if $(RESUME),--resume)

$(CLIENTS)/installed:
	python=$$(tools/find_python.sh 3.11) && tools/install_clients.sh "$$python" $(CLIENTS)
	@touch $@

# make_environment.py always runs, but updates this stamp file only if it has installed something.
$(VENV)/installed: always
	@$(BASE_PYTHON) tools/make_environment.py $(VENV)

$(CUDA_HOST)/installed: always
	@$(BASE_PYTHON) tools/make_environment.py --wheel mxnet-cu112 $(CUDA_HOST)

build/cuda-host/libstand_in.so: $(CUDA_HOST)/installed tests/cuda_host/build.py $(STAND_IN)
	$(CUDA_HOST)/bin/python tests/cuda_host/build.py $(@D)

$(VENV)/core: $(VENV)/installed setup.py $(NATIVE) $(UNLESS_COMPILED)
	@echo "Compiling the native core for this CPU, which takes about a minute on two cores"
	@GLUON_MP_ISA=native $(COMPILE)
	@touch $@

$(VENV)/cores: $(VENV)/installed setup.py $(NATIVE) $(UNLESS_COMPILED)
	@echo "Compiling the native core for every kind of CPU"
	@$(COMPILE)
	@touch $@ $(VENV)/core

clean:
	rm -rf $(VENV) .venv-* build gluon_mp/_native/*.so gluon_mp/_native/cudnn/*.so
