# Every target installs what it needs in a virtual environment in this folder, from Python 3.11+ and pip alone.
# To use an environment that you already have, as it is, name it: `make test VENV=~/envs/jax`.
PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= $(if $(filter .venv,$(VENV)),.venv-demo,$(VENV))
BENCH_VENV ?= .venv-bench
QUARTO_ENV ?= .venv-quarto
S3_ENV ?= .venv-s3
SOX_ENV ?= .venv-sox
TOKENIZERS_ENV ?= .venv-tokenizers
JOBS ?= auto
# An editable install compiles these, so a change to one installs again.
KERNEL := setup.py $(wildcard kernel/*)

# The stamp that builds the environment $1, or nothing if that is an existing one of the user's.
installed = $(if $(filter .venv%,$1),$1/.installed,$(if $(wildcard $1),,$1/.installed))
DEV := $(call installed,$(VENV))
BIN := $(abspath $(VENV))/bin
# conda-forge's Quarto only works through its environment's activation scripts.
WITH_QUARTO = $(if $(wildcard $(QUARTO_ENV)/bin/quarto),micromamba run -p $(abspath $(QUARTO_ENV)))

export PYTHONPATH := $(CURDIR)
export PATH := $(PATH):$(abspath $(S3_ENV))/bin:$(abspath $(SOX_ENV))/bin
# Installs skip byte-compiling, which takes minutes for torch and TensorFlow, so what is used is compiled on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo check-device s3 sox test test-nbdev test-tokenizers lint format export readme sync-check docs bench install quarto has-quarto clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: $(call installed,$(DEMO_VENV)) ## Train a small classifier on handwritten digits
	$(DEMO_VENV)/bin/python examples/demo.py

check-device: $(call installed,$(DEMO_VENV)) ## Check and time placement, prefetching, transforms and scan on JAX's default device
	$(DEMO_VENV)/bin/python -m benchmarks.device

test: $(DEV) ## Run every notebook against the exported package, and tests/ (TESTS=path for some)
	$(BIN)/python -m pytest --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal $(TESTS)

test-nbdev: $(DEV) ## Run every notebook on its own copy of the code (SAVE=1 stores the outputs)
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	JAX_DATALOADER_CACHE=$$cache JAX_NUM_CPU_DEVICES=8 JAX_PLATFORMS=cpu TF_CPP_MIN_LOG_LEVEL=2 HF_UPDATE_DOWNLOAD_COUNTS=0 \
	$(BIN)/nbdev-test $(if $(SAVE),--save --n-workers 1,$(if $(filter-out auto,$(JOBS)),--n-workers $(JOBS))) $(TESTS)
	$(if $(SAVE),$(BIN)/nbdev-clean)

# transformers holds tokenizers below 1.0 in the development environment, but the `hf` extra alone gets 1.0.
WITH_TOKENIZERS := $(addprefix nbs/api/text/,tokenizer spans chat preferences prompts tokenize) \
	nbs/recipes/masked_lm nbs/tutorials/10_buckets
test-tokenizers: $(DEV) ## Run the pages that tokenise on tokenizers 1.x, which is installed in a folder of its own
	test -d $(TOKENIZERS_ENV)/tokenizers || $(BIN)/python -m pip install --quiet --no-deps --target $(TOKENIZERS_ENV) 'tokenizers>=1'
	PYTHONPATH=$(CURDIR):$(abspath $(TOKENIZERS_ENV)) $(BIN)/python -m pytest $(addsuffix .ipynb,$(WITH_TOKENIZERS))

lint: $(DEV) ## Run ruff and mypy
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(DEV) ## Format notebooks and scripts, then export
	$(BIN)/ruff format
	$(MAKE) export

export: $(DEV) ## Clean the notebooks and write jax_dataloader/ from them
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

readme: $(DEV) has-quarto ## Write README.md from nbs/index.ipynb (needs Quarto)
	$(WITH_QUARTO) $(BIN)/nbdev-readme

sync-check: $(DEV) has-quarto ## Check that the package, README and benchmarks page match their sources (needs Quarto)
	$(WITH_QUARTO) $(BIN)/python -m tools.check_sync

# One Quarto process takes no longer than two, as those set the project up again for every page.
docs: $(DEV) has-quarto ## Render the site into _docs/ and check its links (needs Quarto)
	rm -rf _proc
	$(WITH_QUARTO) $(BIN)/nbdev-docs --n-workers 1
	$(BIN)/python -m tools.check_links _docs

bench: $(call installed,$(BENCH_VENV)) ## Race the peers and write the benchmarks page (RACES=name only prints some)
	$(BENCH_VENV)/bin/python -m benchmarks $(RACES)

install: $(DEV) ## Only build the development environment

quarto: ## Install Quarto from conda-forge into this folder (needs micromamba)
	test -x $(QUARTO_ENV)/bin/quarto || micromamba create --yes --quiet -p $(abspath $(QUARTO_ENV)) -c conda-forge quarto=1.9

s3: ## Install an S3 server from conda-forge into this folder, for the tests that need one (needs micromamba)
	test -x $(S3_ENV)/bin/minio || micromamba create --yes --quiet -p $(abspath $(S3_ENV)) -c conda-forge minio-server

sox: ## Install sox from conda-forge into this folder, for the tests that check audio against it (needs micromamba)
	test -x $(SOX_ENV)/bin/sox || micromamba create --yes --quiet -p $(abspath $(SOX_ENV)) -c conda-forge sox

clean: ## Remove the environments and everything built
	rm -rf .venv .venv-* _docs _proc build dist *.egg-info jax_dataloader/images/*.so

# Without this check nbdev would try to install Quarto with sudo.
has-quarto:
	@$(WITH_QUARTO) sh -c 'command -v quarto' >/dev/null || \
	{ echo "Quarto is missing. Put it on PATH (quarto.org), or run 'make quarto', which needs micromamba." >&2; exit 1; }

# The pip that comes with Python 3.11 takes about twice as long as a new one.
define create
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(@D)
	$(pip) --upgrade pip
endef
pip = $(@D)/bin/python -m pip install --quiet --no-compile

$(VENV)/.installed: settings.ini $(KERNEL)
	$(create)
	$(pip) --editable '.[all,dev]'
	touch $@

ifneq ($(DEMO_VENV),$(VENV))
$(DEMO_VENV)/.installed: settings.ini $(KERNEL)
	$(create)
	$(pip) --editable '.[demo]'
	touch $@
endif

# PyPI's jax-dataloader is another project with our import name, so it goes where only its own races look.
# So does transformers, which needs an older tokenizers.
$(BENCH_VENV)/.installed: settings.ini $(KERNEL) benchmarks/requirements.txt
	$(create)
	$(pip) --editable '.[all]' --requirement benchmarks/requirements.txt
	$(pip) --no-deps litdata mosaicml-streaming
	$(pip) --no-deps --upgrade --target $(@D)/namesake jax-dataloader==0.1.4
	$(pip) --upgrade --target $(@D)/transformers transformers
	touch $@
