# Every target does its own set-up, in .venv. docs/building.md lists them.

PYTHON ?= python3
PADDLE_PYTHON ?= $(PYTHON)
OLD_PADDLE_PYTHON ?= python3.8
VENV := .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
OLDEST_JAX := 0.10.2
NEWEST_JAX := 0.12.*
JAXLIB := $(abspath $(VENV))/oldest-jaxlib
IN_PLACE := --no-build-isolation --no-deps --config-settings=build-dir=build \
	--config-settings=cmake.define.JAX_OPS_JAXLIB_DIR=$(JAXLIB)/jaxlib
NATIVE_SOURCES = $(shell find csrc xla_ffi benchmarks examples tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
PYTEST_ON_ALL_CORES := --numprocesses=auto --maxprocesses=8 --dist=worksteal
# The tests of all that uses JAX's internals, and the contract suite on one case for each kind of rule that an op can have.
DEPENDS_ON_JAX := tests/core tests/programs tests/collectives tests/release tests/extend/test_define.py \
	tests/strided/test_view_transformations.py tests/test_contract.py jax_ops README.md docs \
	-k 'not test_contract or cast-stochastic or multiply-windows or nms-plain or roi_align-plain or row_conv or take_valid or resnet_unit-training'
RUN_NOTEBOOKS := $(BIN)/jupyter nbconvert --execute --ExecutePreprocessor.record_timing=False notebooks/*.ipynb
export PATH := $(BIN):$(PATH)

# With nvcc and an NVIDIA driver, JAX's plugin for the newest CUDA that the driver runs. Without nvcc there are no
# kernels for the GPU, so JAX is left on the CPU.
DRIVER := $(shell command -v $(or $(CUDACXX),nvcc) >/dev/null && \
	nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -o '^[0-9][0-9]*')
JAX := jax$(if $(DRIVER),[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)])

# A checkout's own builds compile no CUDA that the machine cannot run. Naming an architecture asks for it anyway.
LOCAL := CMAKE_ARGS="-DJAX_OPS_CUDA=$(if $(DRIVER)$(CUDAARCHS)$(CMAKE_CUDA_ARCHITECTURES),AUTO,OFF) $$CMAKE_ARGS"

.PHONY: demo detect resnet train train-detr train-oriented test test-xla test-versions test-oldest test-newest \
	test-wheel test-jax test-install test-large test-notebooks test-peers record bench peers paddle lint format docs \
	notebooks sanitize sanitize-cpu build sdist dist clean
.NOTPARALLEL:

demo: build $(VENV)/.demo
	$(BIN)/python -m examples.find_coins $(if $(IMAGE),"$(IMAGE)") $(ARGS)

detect: build $(VENV)/.detect
	$(BIN)/python -m examples.detect_tiles $(if $(IMAGE),"$(IMAGE)") $(ARGS)

resnet: build $(VENV)/.detect
	$(BIN)/python -m examples.resnet.classify $(if $(IMAGE),"$(IMAGE)") $(ARGS)
	$(BIN)/python -m examples.resnet.saliency $(if $(IMAGE),"$(IMAGE)")

train: build $(VENV)/.train
	$(BIN)/python -m examples.faster_rcnn.train $(ARGS)

train-detr: build $(VENV)/.train
	$(BIN)/python -m examples.deformable_detr.train $(ARGS)

train-oriented: build $(VENV)/.train
	$(BIN)/python -m examples.oriented.train $(ARGS)

test: build $(VENV)/.test
	$(LOCAL) $(BIN)/python -m pytest $(PYTEST_ON_ALL_CORES) $(ARGS)

test-xla:
	JAX_OPS_IMPLEMENTATION=xla $(MAKE) test

# A missing Python is reported at once, not after the first suite.
test-versions:
	@.ci/python 3.11 && .ci/python 3.12
	$(MAKE) test-oldest test-newest

test-oldest test-newest: export JAX_DISABLE_MOST_OPTIMIZATIONS = 0

test-oldest: dist
	.ci/install "$$(.ci/python 3.11)" dist/*.whl '$(JAX)==$(OLDEST_JAX)' .ci/suite $(PYTEST_ON_ALL_CORES) $(ARGS)

test-newest: dist
	.ci/install "$$(.ci/python 3.12)" dist/*.whl '$(JAX)==$(NEWEST_JAX)' .ci/suite $(PYTEST_ON_ALL_CORES) $(ARGS)

# The wheel of `test-wheel`, under another Python and the newest JAX, in the tests that depend on JAX.
test-jax: test-wheel
	CUDACXX=none .ci/install "$$(.ci/python 3.12)" build/wheel/*.whl '$(JAX)==$(NEWEST_JAX)' \
		.ci/suite $(PYTEST_ON_ALL_CORES) $(DEPENDS_ON_JAX) $(ARGS)

test-wheel: build $(VENV)/.test
	rm -rf build/wheel
	$(LOCAL) $(PIP) wheel --quiet --wheel-dir build/wheel $(IN_PLACE) .
	.ci/install $(BIN)/python build/wheel/*.whl jax
	$(LOCAL) .ci/outside build/wheel/*.whl $(BIN)/python

# The wheel is built from the sdist, with nvcc if there is one. CUDACXX=none hides it from the other two.
test-install: dist
	.ci/install $(BIN)/python dist/*.whl '$(JAX)'
	CUDACXX=none .ci/install $(BIN)/python dist/*.tar.gz jax
	CUDACXX=none .ci/install $(BIN)/python "git+file://$(CURDIR)" jax

# One process, as each test fills much of the GPU.
test-large: build $(VENV)/.test
	$(BIN)/python -m pytest -m large $(ARGS)

test-notebooks: build $(VENV)/.notebooks
	$(LOCAL) $(RUN_NOTEBOOKS) --to notebook --output-dir out/notebooks

test-peers: build $(VENV)/.test peers paddle
	$(BIN)/python -m pytest -m peers -rfEs tests/peers --paddle-envs=$(VENV) $(ARGS)

# With the oldest JAX, since a saved program must open on every later one.
record: build $(VENV)/.test
	@$(BIN)/python -c 'import jax, sys; sys.exit(jax.__version__ != "$(OLDEST_JAX)" and "This needs JAX $(OLDEST_JAX), as Python 3.11 gets.")'
	$(BIN)/python -m tests.record

bench: build $(VENV)/.demo
	$(BIN)/python -m benchmarks $(ROWS) $(ARGS)

peers: $(VENV)/.peers

paddle: $(VENV)/paddle-2.6/.installed $(VENV)/paddle-1.8/.installed

lint: $(VENV)/.lint $(VENV)/.runtime-$(or $(DRIVER),cpu)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES) && echo "clang-format: clean"

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict --site-dir out/site

notebooks: build $(VENV)/.notebooks
	$(LOCAL) $(RUN_NOTEBOOKS) --inplace

# Each array gets an allocation of its own: in JAX's usual pool, an overrun would land in a neighbour unseen.
sanitize: build
	for tool in memcheck racecheck; do \
		XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool $$tool --error-exitcode 1 \
			--report-api-errors no --target-processes application-only $(BIN)/python -m tests.every_kernel_path || exit; \
	done

sanitize-cpu: build $(VENV)/.test
	tests/sanitize_cpu.sh $(BIN)/python $(JAXLIB)/jaxlib

# An editable install without build isolation, so that rebuilds are incremental. It is verbose to show its progress.
build: $(VENV)/.build $(VENV)/.runtime-$(or $(DRIVER),cpu) $(JAXLIB)
	@$(LOCAL) $(PIP) install --verbose $(IN_PLACE) --editable .
	@$(BIN)/python -m jax_ops

sdist: $(VENV)/.dist
	rm -rf dist
	$(BIN)/pyproject-build --quiet --sdist

# Wheels are built from the sdist and in isolation, as pip would for a user.
dist: sdist
	$(PIP) wheel --quiet --no-deps --wheel-dir dist dist/*.tar.gz

clean:
	rm -rf $(VENV) build dist out

$(VENV)/.venv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jax_ops needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.runtime-%: pyproject.toml | $(VENV)/.venv
	$(PIP) install --quiet --no-compile '$(JAX)>=$(OLDEST_JAX)' flatbuffers
	@touch $@

# Only for its FFI headers, whichever JAX the environment runs. It is the one that pip would build with.
$(JAXLIB): | $(VENV)/.venv
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' \
		| grep ^jaxlib >$@.txt
	$(PIP) install --quiet --no-deps --no-compile --target $@ --requirement $@.txt

$(addprefix $(VENV)/.,build demo detect train test lint peers notebooks docs dist): $(VENV)/.%: pyproject.toml | $(VENV)/.venv
	$(PIP) install --quiet --no-compile --group $*
	@touch $@

# Each PaddlePaddle has an environment of its own, as neither runs on every Python that JAX does. Without a suitable
# interpreter it is left out, and its tests skip. Arguments: the interpreter's variable, its versions, the packages.
define install-paddle
@if $($1) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] not in "$2".split())' 2>/dev/null; then \
	echo "Installing $(firstword $3) in $(@D)" && $($1) -m venv --clear $(@D) && \
	$(@D)/bin/python -m pip --disable-pip-version-check install --quiet $3 && touch $@; \
else \
	echo "Leaving out $(firstword $3): '$($1)' is not a Python that it runs on ($2). Set $1= to one."; \
fi
endef

$(VENV)/paddle-2.6/.installed: | $(VENV)/.venv
	$(call install-paddle,PADDLE_PYTHON,3.8 3.9 3.10 3.11 3.12,paddlepaddle==2.6.2 setuptools)

# It does not import with a later NumPy or protobuf.
$(VENV)/paddle-1.8/.installed: | $(VENV)/.venv
	$(call install-paddle,OLD_PADDLE_PYTHON,3.8,paddlepaddle==1.8.5 'numpy<1.24' 'protobuf<3.21')
