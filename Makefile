PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
READY := .venv/.installed
DATA ?= ../shared/data
# `make gpu` installs nothing, since a GPU machine often has its own torch and no package index.
GPU_PYTHON ?= $(if $(wildcard $(READY)),$(BIN)/python,python3)
INSTALL ?= $(BIN)/python -m pip install --quiet
BENCHMARK := QT_QPA_PLATFORM=offscreen $(BIN)/python benchmarks

.PHONY: demo test lint wheel gpu figures

demo: $(READY)
	JCAS_CACHE=runs/cache $(BIN)/python train.py output=runs/demo overwrite=true
	$(BIN)/python infer.py checkpoint=runs/demo/model.safetensors input=runs/cache/demo/images output=runs/demo/segmented
	@echo "The pictures are in runs/demo/report.html and runs/demo/segmented/masks."

# The tests' images are too small to keep two threads busy, so each core gets tests of its own.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(READY)
	.ci/wheel $(BIN)/python

gpu:
	$(GPU_PYTHON) benchmarks/gpu.py "$(DATA)" $(GPU_OPTIONS)

# The figures in the docs. It takes hours, and the timings need an idle machine.
figures: $(READY)
	$(INSTALL) --editable ".[benchmarks]" napari-convpaint
	$(BENCHMARK)/accuracy.py "$(DATA)" --methods hybrid dino --seed 0 1 2
	$(BENCHMARK)/accuracy.py "$(DATA)" --sets corel msrc21 camvid graz02 cracks --budgets few --methods hybrid dino
	$(BENCHMARK)/live.py "$(DATA)" accuracy
	$(BENCHMARK)/live.py "$(DATA)" corrections --methods hybrid dino forest convpaint_dino
	$(BENCHMARK)/stacks.py "$(DATA)"
	$(BENCHMARK)/novelty.py "$(DATA)"
	$(BENCHMARK)/point_check.py "$(DATA)"
	$(BENCHMARK)/speed.py "$(DATA)"
	$(BENCHMARK)/boosting.py "$(DATA)/camvid" --backends numba --threads 1
	$(BENCHMARK)/live.py "$(DATA)" latency --methods hybrid dino forest
	$(BENCHMARK)/live.py "$(DATA)" opening --sets vnc --methods hybrid dino
	$(BENCHMARK)/size.py "$(DATA)" --parts mosaic tenfold --images 100
	$(BENCHMARK)/size.py "$(DATA)" --parts features --megapixels 3
	$(BIN)/python train.py --multirun dataset=msrc21 dataset.root="$(DATA)/msrc21" model=jcas seed=0,1,2
	$(BIN)/python train.py --multirun experiment=stypboost_corel dataset.root="$(DATA)/corel" dataset.shuffle=1,2,3,4,5
	$(BIN)/python train.py experiment=jcas_graz02 dataset.root="$(DATA)/graz02" output=runs/graz02 overwrite=true
	$(BIN)/python train.py experiment=stypboost_cracks dataset.root="$(DATA)/cracks" output=runs/cracks overwrite=true

$(READY): pyproject.toml .python-version
	@$(PYTHON) -V 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." || { echo "error: Python $(PYTHON_VERSION) is required; install it from python.org or with 'uv python install $(PYTHON_VERSION)', or set PYTHON to its path" >&2; exit 1; }
	@$(BIN)/python -V 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." || $(PYTHON) -m venv --clear .venv
	$(INSTALL) --editable ".[dev]"
	touch $@
