# Every target sets up .venv for itself. PYTHON names the interpreter to build it from.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
UNFINISHED := .venv/.unfinished

# The versions that CI runs. The package's own requirements are ranges, in setup.cfg.
TORCH := torch==2.13.0
TRITON := triton==3.6.0
PINS := $(TORCH) torchao==0.18.0 transformers==5.17.0 ruff==0.17.8 mypy==2.5.0 \
	compressed-tensors==0.21.0 peft==0.22.0 accelerate==1.16.0 diffusers==0.43.0 msgspec==0.23.0

# Newer releases lie in folders of their own, which go before .venv's packages on Python's path.
NEWER_TRITONS := .venv/triton-3.8.0 .venv/triton-3.9.0
NEWEST_TRANSFORMERS := .venv/transformers-5.27.1
ITS_REQUIREMENTS := huggingface_hub==2.8.0 kernels==0.19.3 httpx2==2.18.2 httpcore2==2.18.2 tomlkit==0.15.3 \
	truststore==0.10.5

# Each vLLM has a Python of its own, which sees its wheel and its requirements before .venv's packages.
OLDEST_VLLM := .venv/vllm-0.26.0
NEWEST_VLLM := .venv/vllm-0.36.0
FOR_VLLM := .venv/for-vllm

PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
USE_TRANSFORMERS = $(sort $(shell grep -rlE --include='test_*.py' --exclude-dir=vllm 'transformers|from models import' test))

# The tests start a hundred Pythons, and each would compile f8sub or vLLM again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-slow other-releases demo lint

test: $(READY)
	$(PYTEST) -m 'not slow'

test-slow: other-releases
	F8SUB_NEWEST_TRITON=$$(echo $(NEWER_TRITONS) | tr ' ' :) \
		F8SUB_TEST_VLLM=$(OLDEST_VLLM)/bin/python:$(NEWEST_VLLM)/bin/python $(PYTEST) -m slow
	PYTHONPATH="$(CURDIR)/$(NEWEST_TRANSFORMERS)" $(PYTEST) -m 'not once' $(USE_TRANSFORMERS)

other-releases: $(addsuffix /.ready,$(NEWER_TRITONS) $(NEWEST_TRANSFORMERS) $(OLDEST_VLLM) $(NEWEST_VLLM))

demo: $(READY)
	$(BIN)/f8sub compare HuggingFaceTB/SmolLM2-135M-Instruct

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): setup.cfg Makefile
	@# An interrupted pip can leave half a package that counts as installed, so start again.
	@if [ -e $(UNFINISHED) ]; then rm -rf .venv; fi
	@mkdir -p .venv && touch $(UNFINISHED) && rm -f $(READY)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(TORCH)
	@# A CUDA build of torch brings the Triton that it pins. A CPU build brings none, and macOS has none.
	if [ "$$(uname)" = Linux ] && ! $(BIN)/python -m pip show -qq triton; then $(BIN)/python -m pip install $(TRITON); fi
	$(BIN)/python -m pip install $(PINS) --editable '.[hf,diffusers,dev]'
	@rm $(UNFINISHED) && touch $(READY)

# Kernels are compiled with these, though not run.
.venv/triton-%/.ready: $(READY)
	rm -rf $(@D) && mkdir $(@D)
	if [ "$$(uname)" = Linux ]; then $(BIN)/python -m pip install --no-deps --no-compile --target $(@D) triton==$*; fi
	@touch $@

.venv/transformers-%/.ready: $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --no-compile --target $(@D) transformers==$* $(ITS_REQUIREMENTS)
	@touch $@

$(FOR_VLLM)/.ready: $(READY) test/integrations/vllm/engine/requirements.txt
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --no-compile --target $(@D) -r $(lastword $^)
	@touch $@

$(NEWEST_VLLM)/.ready: ITS_TRANSFORMERS := $(NEWEST_TRANSFORMERS)
$(NEWEST_VLLM)/.ready: $(NEWEST_TRANSFORMERS)/.ready

.venv/vllm-%/.ready: $(FOR_VLLM)/.ready
	rm -rf $(@D)
	$(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --no-deps --no-compile vllm==$*
	printf 'import site; site.addsitedir("%s")\n' $(abspath $(ITS_TRANSFORMERS) $(FOR_VLLM)) \
		"$(CURDIR)"/.venv/lib/*/site-packages > "$$(echo $(@D)/lib/*/site-packages)/outer.pth"
	@touch $@
