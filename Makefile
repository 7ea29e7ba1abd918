# Every target sets up .venv for itself. PYTHON names the interpreter to build it from.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NEWEST := .venv/newest-triton
UNFINISHED := .venv/.unfinished

# The versions that CI runs. The package's own requirements are ranges, in setup.cfg.
TORCH := torch==2.13.0
TRITON := triton==3.6.0
NEWEST_TRITON := triton==3.8.0
PINS := $(TORCH) torchao==0.18.0 transformers==5.17.0 ruff==0.17.8 mypy==2.5.0 \
	compressed-tensors==0.21.0 peft==0.22.0 accelerate==1.16.0

.PHONY: test demo lint

test: $(READY) $(NEWEST)/.ready
	F8SUB_NEWEST_TRITON=$(NEWEST) $(BIN)/python -m pytest -n 2 --dist worksteal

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
	$(BIN)/python -m pip install $(PINS) --editable '.[hf,dev]'
	@rm $(UNFINISHED) && touch $(READY)

# Kernels are also compiled, though not run, with the newest Triton that f8sub supports.
$(NEWEST)/.ready: $(READY)
	rm -rf $(NEWEST) && mkdir $(NEWEST)
	if [ "$$(uname)" = Linux ]; then $(BIN)/python -m pip install --no-deps --target $(NEWEST) $(NEWEST_TRITON); fi
	@touch $@
