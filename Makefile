# Each target builds the environment that it needs. PYTHON chooses the interpreter for that.
PYTHON ?= python3
CONDA ?= micromamba
export PYTHONPATH := $(CURDIR):$(CURDIR)/examples

.PHONY: demo test peers lint floors bench accuracy

demo: .venv/stamp
	.venv/bin/python examples/forecast.py $(ARGS)

test: .venv/stamp
	.venv/bin/python -m pytest $(ARGS)

peers: .venv/stamp
	.venv/bin/python tests/peers/run_tqdm.py
	.venv/bin/python tests/peers/run_pymca.py
	.venv/bin/python tests/peers/run_pytorch_ts.py
	.venv/bin/python tests/peers/run_gluonts.py

lint: .venv/stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

floors: .venv-floors/stamp
	.venv-floors/bin/python -m pytest $(ARGS)

bench: .venv-bench/stamp
	.venv-bench/bin/python benchmarks/progress.py
	.venv-bench/bin/python benchmarks/metrics.py $(ARGS)
	.venv-bench/bin/python benchmarks/chunks.py
	.venv-bench/bin/python benchmarks/workers.py
	.venv-bench/bin/python benchmarks/batches.py
	.venv-bench/bin/python benchmarks/estimator.py $(ARGS)
	.venv-bench/bin/python benchmarks/resuming.py
	$(MAKE) accuracy ARGS=

accuracy: .venv/stamp
	.venv/bin/python benchmarks/accuracy.py $(ARGS)

.venv/stamp: tests/requirements.txt
.venv-bench/stamp: benchmarks/requirements.txt
.venv/stamp .venv-bench/stamp:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

# From conda-forge, whose torchvision is built for its CPU build of torch.
.venv-floors/stamp: tests/requirements.txt tests/floors.txt
	rm -rf $(@D)
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		python=3.9 pytorch-cpu=2.0.0 'torchvision=0.15.2=cpu*' 'numpy<2' pip actionlint
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
		--requirement tests/requirements.txt --requirement tests/floors.txt
	touch $@
