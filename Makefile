# Each target sets up what it needs, in .venv.
BASE_PYTHON ?= python3
VENV ?= .venv
PYTHON = $(VENV)/bin/python
CLIENTS ?= .venv-clients
ROUNDS ?= 5
NATIVE = $(shell find gluon_mp/_native/src tests/native -name '*.cc' -o -name '*.h')
JOBS ?= -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test lint test-builds test-emulated test-sanitizers test-onednn-bf16 test-horovod
.PHONY: test-clients test-pythons wheel sweep benchmark clean

demo: $(VENV)/core
	$(PYTHON) examples/imagenet/train_imagenet.py --amp --auto-layout --save-dir runs/demo

test: $(VENV)/cores
	$(PYTHON) -m pytest -q $(JOBS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run -Werror $(NATIVE)

test-builds: $(VENV)/cores
	tools/test_builds.sh $(PYTHON) $(JOBS)

test-emulated: $(VENV)/installed
	tools/test_emulated.sh $(PYTHON) avx512_core
	tools/test_emulated.sh $(PYTHON) avx512_bf16

test-clients: $(VENV)/core $(CLIENTS)/installed
	$(CLIENTS)/bin/python -m pytest -q -rs tests/clients

test-pythons: $(VENV)/core
	tools/test_pythons.sh $(PYTHON) $(JOBS)

test-sanitizers: $(VENV)/core
	tools/test_sanitizers.sh $(PYTHON)

test-onednn-bf16: $(VENV)/core
	tools/test_onednn_bf16.sh $(PYTHON)

test-horovod: $(VENV)/core
	tools/test_horovod.sh $(PYTHON)

wheel:
	tools/build_wheel.sh $(BASE_PYTHON)

sweep: $(VENV)/core
	$(PYTHON) -m tests.families

benchmark: $(VENV)/core $(CLIENTS)/installed
	$(PYTHON) benchmarks/steps.py --rounds $(ROUNDS) --patience 120 --no-compile --chart docs/speed.png \
		--clients-python $(CLIENTS)/bin/python $(if $(TORCH_PYTHON),--torch-python $(TORCH_PYTHON)) \
		$(if $(OPENVINO_PYTHON),--openvino-python $(OPENVINO_PYTHON))

$(CLIENTS)/installed:
	tools/install_clients.sh $(BASE_PYTHON) $(CLIENTS)
	@touch $@

$(VENV)/installed: pyproject.toml
	@echo "Installing MXNet, GluonCV and the tools into $(VENV)"
	@test -x $(PYTHON) || $(BASE_PYTHON) -m venv $(VENV)
	@GLUON_MP_ISA=none $(PYTHON) -m pip install --quiet --editable ".[cpu,examples,dev]"
	@touch $@

$(VENV)/core: $(VENV)/installed setup.py $(NATIVE)
	@echo "Compiling the native core for this CPU, which takes about a minute on two cores"
	@GLUON_MP_ISA=native $(PYTHON) setup.py --quiet build_ext --inplace
	@touch $@

$(VENV)/cores: $(VENV)/installed setup.py $(NATIVE)
	@echo "Compiling the native core for every kind of CPU"
	@$(PYTHON) setup.py --quiet build_ext --inplace
	@touch $@ $(VENV)/core

clean:
	rm -rf $(VENV) .venv-* build gluon_mp/_native/*.so
