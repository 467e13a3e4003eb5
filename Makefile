# Each target builds the environment that it needs. PYTHON chooses the interpreter for that.
PYTHON ?= python3
CONDA ?= micromamba
export PYTHONPATH := $(CURDIR):$(CURDIR)/examples
PYTEST = -m pytest -m "not slow" -n logical --maxprocesses 4 --dist loadfile $(ARGS)

.PHONY: demo test lazy gpu gpu-ordinary gpu-own gpu-bench peers lint floors bench accuracy

# The tests run side by side, where torch's threads would wait for each other.
test lazy gpu floors: export OMP_NUM_THREADS = 1

demo: .venv-demo/stamp
	.venv-demo/bin/python examples/forecast.py $(ARGS)

test: .venv/stamp
	.venv/bin/python $(PYTEST)

# The ordinary tests that take their device from TRAINKIT_DEVICE.
on_device = $(foreach name,$(1),tests/trainkit_tests/estimator/test_$(name).py)
QUICK = batches estimators refusals
ORDINARY = $(QUICK) estimator_refusals trainer step monitoring saving checkpoints own_loops \
	resuming_state same_run any_program
FILES ?= $(QUICK)

lazy: .venv/stamp
	TRAINKIT_DEVICE=lazy .venv/bin/python -m pytest $(call on_device,$(FILES))

# With the torch that PYTHON has. Tests whose other libraries are absent are skipped.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this torch finds no GPU'"
	$(PYTHON) -c "import hypothesis, pytest_timeout, tqdm" || $(PYTHON) -m pip install hypothesis pytest pytest-timeout tqdm
	$(MAKE) --keep-going gpu-ordinary gpu-own gpu-bench

gpu-ordinary:
	TRAINKIT_DEVICE=cuda $(PYTHON) -m pytest $(call on_device,$(ORDINARY)) \
		$(call on_device,gpu)::test_a_cpu_run_does_not_initialise_cuda

gpu-own:
	TRAINKIT_REQUIRE_GPU=1 $(PYTHON) -m pytest -m gpu $(shell grep -rl --include='*.py' 'mark\.gpu' tests)

gpu-bench:
	$(PYTHON) benchmarks/device.py --device cuda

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
	.venv-bench/bin/python benchmarks/ranks.py
	.venv-bench/bin/python benchmarks/device.py $(ARGS)
	$(MAKE) accuracy ARGS=

accuracy: .venv-bench/stamp
	.venv-bench/bin/python benchmarks/accuracy.py $(ARGS)

.venv/stamp: tests/requirements.txt
# The tests use only its schedulers, and its torchvision would bring another torch.
.venv/stamp: NO_DEPS = timm
.venv-bench/stamp: benchmarks/requirements.txt
.venv-demo/stamp: examples/requirements.txt
.venv/stamp .venv-bench/stamp .venv-demo/stamp:
	@echo "Building $(@D), once. On Linux, torch can be a download of some gigabytes."
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check --requirement $<
	$(if $(NO_DEPS),$(@D)/bin/python -m pip install --disable-pip-version-check --no-deps $(NO_DEPS))
	touch $@

# From conda-forge, whose torchvision is built for its CPU build of torch.
.venv-floors/stamp: tests/requirements.txt tests/floors.txt
	rm -rf $(@D)
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		python=3.9 pytorch-cpu=2.0.0 'torchvision=0.15.2=cpu*' 'numpy<2' pip actionlint
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
		--requirement tests/requirements.txt --requirement tests/floors.txt
	touch $@
