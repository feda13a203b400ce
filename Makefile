PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
BIN := .venv/bin
SOURCES := $(sort $(shell find runtime calibration export tools -type f -not -name '*.pyc'))
# The editable install links each file, so it is repeated whenever the list of files changes.
INSTALLED := .venv/installed-$(firstword $(shell echo $(SOURCES) | cksum))

# TensorRT's Python bindings, as CUDA's major version and their own. They are x86-64 wheels of 1 MB.
BINDINGS := $(if $(filter x86_64,$(shell uname -m)),12/10.3.0 13/10.13.3.9 13/10.16.1.11 13/11.4.0.106 12/11.5.0.63)
# JetPack 6 has Python 3.10, so what a device runs is tested on that too.
DEVICE_PYTHON := build/python3.10
CUDA := $(CURDIR)/build/cuda/targets/x86_64-linux
CONDA := micromamba create --quiet --yes --channel conda-forge

.PHONY: install demo test test-long test-bindings test-install test-kit test-driver test-socketcan soak fuzz lint format bench bench-accuracy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt \
		--editable '.[bench,dask,ros,dev]' --config-settings editable_mode=strict
	rm -f .venv/installed-*
	touch $@

demo: install
	$(BIN)/limphome demo

test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=2 --dist=loadfile --ignore=tests/runtime/live/real_time

# The trials at 100 ticks a second need the machine to themselves.
test-long: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=2 --dist=loadfile -m long
	$(BIN)/pytest tests/runtime/live/real_time

$(DEVICE_PYTHON):
	$(CONDA) --prefix $(CURDIR)/$@ python=3.10 pip

test-bindings: install $(addprefix build/bindings/,$(BINDINGS))
	$(BIN)/pytest -m bindings

build/bindings/%: | $(DEVICE_PYTHON)
	$(DEVICE_PYTHON)/bin/python -m pip install --quiet --no-deps --target $@ tensorrt-cu$(*D)-bindings==$(*F)

test-install: install $(DEVICE_PYTHON)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m install

test-kit: install build/aarch64
	$(BIN)/pytest -m kit

build/aarch64:
	$(CONDA) --prefix $(CURDIR)/$@ --platform linux-aarch64 python=3.10 sysroot_linux-aarch64=2.34 libstdcxx

test-driver: install build/pycuda
	$(BIN)/pytest -m driver

build/cuda:
	$(CONDA) --prefix $(CURDIR)/$@ cuda-version=12.6 cuda-driver-dev_linux-64 cuda-cudart-dev_linux-64 cuda-profiler-api

build/pycuda: | install build/cuda
	$(BIN)/python -m pip download --quiet --no-deps --no-binary pycuda --dest build pycuda==2026.1
	tar -C build -xf build/pycuda-2026.1.tar.gz
	cd build/pycuda-2026.1 && $(CURDIR)/$(BIN)/python configure.py --cuda-root=$(CUDA) \
		--no-cuda-enable-curand --cudadrv-lib-dir=$(CUDA)/lib/stubs --cxxflags=-O0
	$(BIN)/python -m pip install --quiet --target $@ build/pycuda-2026.1 'cuda-bindings==12.9.*'

test-socketcan: install build/kernel
	$(BIN)/pytest -m socketcan

# Debian's kernel, unpacked and not installed.
build/kernel:
	mkdir -p $@.part
	cd $@.part && apt-get download -qq $$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $$2; exit}')
	dpkg-deb -x $@.part/*.deb $@
	rm -r $@.part

soak: install
	LIMPHOME_SOAK=1 $(BIN)/pytest -m field --capture=no

fuzz: install
	$(BIN)/python tests/fuzz.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: install
	$(BIN)/limphome bench --data $(or $(LIMPHOME_DATA),../shared/data)

bench-accuracy: install
	$(BIN)/python tests/benchmark_accuracy.py
