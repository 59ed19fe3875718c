# Each target sets up what it needs, in .venv.
BASE_PYTHON ?= python3
VENV ?= .venv
PYTHON = $(VENV)/bin/python
NATIVE = $(shell find gluon_mp/_native/src -name '*.cc' -o -name '*.h')

.PHONY: demo test lint test-sanitizers test-onednn-bf16 test-horovod sweep benchmark clean

demo: $(VENV)/installed
	$(PYTHON) examples/imagenet/train_imagenet.py --amp --auto-layout --save-dir runs/demo

test: $(VENV)/installed
	$(PYTHON) -m pytest -q

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run -Werror $(NATIVE)

test-sanitizers: $(VENV)/installed
	tools/test_sanitizers.sh $(PYTHON)

test-onednn-bf16: $(VENV)/installed
	tools/test_onednn_bf16.sh $(PYTHON)

test-horovod: $(VENV)/installed
	tools/test_horovod.sh $(PYTHON)

sweep: $(VENV)/installed
	$(PYTHON) -m tests.families

benchmark: $(VENV)/installed
	$(PYTHON) benchmarks/steps.py --rounds 7 --patience 120 --chart docs/speed.png $(if $(TORCH_PYTHON),--torch-python $(TORCH_PYTHON))

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	test -x $(PYTHON) || $(BASE_PYTHON) -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --editable ".[cpu,examples,dev]"
	touch $@

clean:
	rm -rf $(VENV) .venv-horovod build gluon_mp/_native/*.so
