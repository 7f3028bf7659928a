PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL = $(BIN)/python -m pip install
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
VOLTA_COMPILER := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(VENV)/nvrtc12)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install demo test-tools test test-all lint

install: $(VENV)/.installed

demo: install
	$(BIN)/archfit plan $(DEMO_MODEL)
	$(BIN)/archfit generate $(DEMO_MODEL)

test-tools: install $(VOLTA_COMPILER) $(VENV)/templates

test: test-tools
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-all: export EVERY_ARCHITECTURE := 1
test-all: test

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# builds.py names the torch that runs on this machine's GPUs and driver.
$(VENV)/.installed: pyproject.toml $(addsuffix /pyproject.toml,$(PLUGINS)) | $(BIN)/pip
	torch=$$($(BIN)/python -I core/device/builds.py) && \
	    $(INSTALL) $${torch:+"$$torch"} -e '.[dev]' $(addprefix -e ./,$(PLUGINS))
	touch $@

# Tests compile for the V100, which takes CUDA 12. In site-packages, torch would load this instead.
$(VENV)/nvrtc12: | $(VENV)/.installed
	$(INSTALL) --no-deps --target $@ nvidia-cuda-nvrtc-cu12

# trl's wheel has the chat templates of many models. Tests read those, and never import it.
$(VENV)/templates: | $(VENV)/.installed
	$(INSTALL) --no-deps --target $@ trl==1.21.0

$(BIN)/pip:
	@command -v "$(PYTHON)" >/dev/null || { \
	    echo "error: $(PYTHON) was not found. Install Python 3.11 or later, or run make PYTHON=..." >&2; exit 1; }
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	    echo "error: archfit needs Python 3.11 or later, and $(PYTHON) is $$("$(PYTHON)" -V 2>&1). Run make PYTHON=..." >&2; exit 1; }
	"$(PYTHON)" -m venv $(VENV)
