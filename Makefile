# Each target does its own set-up, in the virtual environment $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCHMARKS ?= jpeg records text raw_text token_files token_memory conversations rows large_files audio bucket map_style planner many_workers scaling lanes metering remote resume changes own_share ported mixing trainer accelerated
GRAPHS ?= 2000

.PHONY: demo test lint docs notebooks bench gpu fuzz

demo: $(VENV)/.installed
	$(BIN)/shardpipes demo

# Many tests wait for other processes, so two cores can run three at a time.
test: $(VENV)/torchdata-0.9 $(VENV)/oldest-trainers $(VENV)/tokenizers-1 $(VENV)/pretrainers build/site/index.html
	SHARDPIPES_TORCHDATA_09=$(abspath $(VENV)/torchdata-0.9) \
	SHARDPIPES_OLDEST_TRAINERS=$(abspath $(VENV)/oldest-trainers) \
	SHARDPIPES_TOKENIZERS_1=$(abspath $(VENV)/tokenizers-1) \
	SHARDPIPES_PRETRAINERS=$(abspath $(VENV)/pretrainers) \
		$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# A warning, such as one for a broken link, fails the build. Nothing is kept from an earlier one.
docs: $(VENV)/.installed-dev
	rm -rf build/site build/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --doctree-dir build/doctrees docs build/site

build/site/index.html: $(VENV)/.installed-dev $(shell find docs notebooks -type f)
	$(MAKE) docs

notebooks: $(VENV)/.installed-dev
	$(BIN)/python tests/notebook_runs.py

bench: $(VENV)/peers/.installed $(VENV)/torchdata-0.9 $(VENV)/tokenizers-1 $(VENV)/pretrainers
	export SHARDPIPES_TORCHDATA_09=$(abspath $(VENV)/torchdata-0.9) \
		SHARDPIPES_TOKENIZERS_1=$(abspath $(VENV)/tokenizers-1) \
		SHARDPIPES_PRETRAINERS=$(abspath $(VENV)/pretrainers); \
	status=0; for name in $(BENCHMARKS); do \
		PYTHONPATH=tests $(VENV)/peers/bin/python tests/benchmarks/$$name.py || status=1; \
	done; exit $$status

gpu: $(VENV)/peers/.installed
	$(BIN)/python -c 'import shardpipes as sp; sp.DataLoader2(sp.from_iterable([]), device="cuda")'
	$(BIN)/pytest -m gpu --numprocesses 4 tests/loader/devices
	PYTHONPATH=tests $(VENV)/peers/bin/python tests/benchmarks/gpu.py

fuzz: $(VENV)/.installed-dev
	SHARDPIPES_FUZZ_GRAPHS=$(GRAPHS) $(BIN)/pytest --hypothesis-show-statistics tests/test_random_graphs.py \
		tests/changes/test_own_share.py
	PYTHONPATH=tests $(BIN)/python tests/fuzz/shards.py
	PYTHONPATH=tests $(BIN)/python tests/fuzz/token_indexes.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ $(VENV)/.installed

# The last release that has DataLoader2, beside the current one. It has wheels up to Python 3.12.
$(VENV)/torchdata-0.9: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --only-binary :all: --python-version 3.11 --target $@ \
		torchdata==0.9.0 portalocker==2.10.1

# The oldest trainers that are supported (transformers 4.57.0 was withdrawn), with the dependencies of which
# they need other versions than the current trainers do.
$(VENV)/oldest-trainers: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ \
		lightning==2.4.0 transformers==4.57.1 huggingface_hub==0.36.2 tokenizers==0.22.2 datasets==4.1.1

# transformers needs an older version.
$(VENV)/tokenizers-1: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ tokenizers==1.0.1

# Only their code for data is run, which imports few of their dependencies.
$(VENV)/pretrainers: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ megatron-core==0.16.1 torchtitan==0.5.0 \
		grain==0.2.18 absl-py array_record etils portpicker einops spmd_types==0.3.1 torch_remat==0.2.2 attn-gym==0.0.17

# The other loaders and what they need. This environment sees the main one, so all sides use the same torch.
# MosaicML Streaming would bring an older NumPy for all of them, so its dependencies are named here instead.
$(VENV)/peers/.installed: $(VENV)/.installed-dev Makefile
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(@D)/bin/python -m pip install litdata==0.2.76 megatron-energon==7.4.1 spdl==0.8.0 \
		datasets==5.2.0 grain==0.2.19 zephon==0.2.0 polars Brotli catalogue python-snappy xxhash zstd
	$(@D)/bin/python -m pip install --no-deps mosaicml-streaming==0.13.0
	touch $@
