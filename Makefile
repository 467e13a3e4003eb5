# Each target builds the environment that it needs. PYTHON chooses the interpreter for that.
PYTHON ?= python3
CONDA ?= micromamba
export PYTHONPATH := $(CURDIR):$(CURDIR)/examples
PYTEST = -m pytest -m "not slow" -n logical --maxprocesses 4 --dist loadfile $(ARGS)

.PHONY: demo test peers lint floors bench accuracy

# The tests run side by side, where torch's threads would wait for each other.
test floors: export OMP_NUM_THREADS = 1

demo: .venv-demo/stamp
	.venv-demo/bin/python examples/forecast.py $(ARGS)

test: .venv/stamp
	.venv/bin/python $(PYTEST)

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
	.venv-floors/bin/python $(PYTEST)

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
.venv-demo/stamp: examples/requirements.txt
.venv/stamp .venv-bench/stamp .venv-demo/stamp:
	@echo "Building $(@D), once. On Linux, torch can be a download of some gigabytes."
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check --requirement $<
	touch $@

# From conda-forge, whose torchvision is built for its CPU build of torch.
.venv-floors/stamp: tests/requirements.txt tests/floors.txt
	rm -rf $(@D)
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		python=3.9 pytorch-cpu=2.0.0 'torchvision=0.15.2=cpu*' 'numpy<2' pip actionlint
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
		--requirement tests/requirements.txt --requirement tests/floors.txt
	touch $@
