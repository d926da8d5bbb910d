PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip --quiet
INSTALLED = $(VENV)/.installed
REQUIREMENTS = $(addprefix requirements/, torch.txt hosts.txt runtime.txt dev.txt)
PEERS = .peers/.installed
DEMO = work_dirs/yoloxpose_stick_figures
WHEELS = .device/wheels
QUICK = $(addprefix tests/, plan samplers ops storage label_maps datasets transforms tracing loading \
	models engine/loops engine/checkpoint/test_saving.py test_layout.py) \
	--ignore tests/models/test_compile.py
MACHINE ?= $(shell uname -m)
DOWNLOAD = $(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $(WHEELS) \
	--platform manylinux2014_$(MACHINE)
# Albumentations would ask the network for its latest release whenever it is imported.
export NO_ALBUMENTATIONS_UPDATE = 1

.PHONY: install test test-quick lint demo bench peers check-device device-wheels

install: $(INSTALLED)

# docs/install.md gives the reason for each step.
$(INSTALLED): $(REQUIREMENTS) requirements/apart.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install $(addprefix -r , $(REQUIREMENTS))
	$(PIP) install --no-deps mmpose==1.3.2 mmsegmentation==1.2.2
	$(PIP) install -r requirements/apart.txt
	$(PIP) uninstall --yes -r requirements/apart.txt
	$(PIP) install --no-deps --upgrade --target $(VENV)/apart -r requirements/apart.txt
	$(PIP) install --no-deps --no-build-isolation --no-cache-dir --no-binary xtcocotools xtcocotools
	$(PIP) uninstall --yes opencv-python opencv-python-headless
	$(PIP) install --no-deps opencv-python-headless
	$(PIP) install --no-deps --no-build-isolation --editable .
	touch $@

peers: $(PEERS)

$(PEERS): requirements/peers.txt | $(INSTALLED)
	$(PIP) install --no-deps --upgrade --target .peers -r requirements/peers.txt
	touch $@

test: install
	$(BIN)/python -m pytest -n 2 --dist loadscope --no-loadscope-reorder

# About a minute. It leaves out the tests that train real models or start several ranks.
test-quick: install
	$(BIN)/python -m pytest -n 2 --dist loadscope --no-loadscope-reorder $(QUICK)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

# One thread trains while a worker loads: more only get in each other's way on so small a model.
demo: install
	$(BIN)/python -m mmbatch.demo.stick_figures data/stick-figures
	@mkdir -p $(DEMO)
	OMP_NUM_THREADS=1 $(BIN)/python -W ignore tools/train.py \
		configs/demo/yoloxpose_stick_figures.py >$(DEMO)/demo.log
	@printf '\nThe full log is in %s.\n\n' $(DEMO)/demo.log
	@sed -n '/^The model received/,$$p' $(DEMO)/demo.log

bench: install peers
	$(PIP) install --no-deps --upgrade --target .peers/bench -r requirements/bench-peers.txt
	MMBATCH_PEERS=$(CURDIR)/.peers $(BIN)/python -m benchmarks.run
	$(if $(MMBATCH_DATA),$(BIN)/python -m benchmarks.experiments growing "$(MMBATCH_DATA)/flowers")

# It runs on $(PYTHON)'s own torch, and installs nothing outside .device.
check-device:
	rm -rf .device/packages
	$(PYTHON) -m pip install --quiet --no-deps --target .device/packages -r requirements/device.txt \
		$(if $(wildcard $(WHEELS)),--no-index --find-links $(WHEELS))
	PYTHONPATH="$(CURDIR):$(CURDIR)/.device/packages$${PYTHONPATH:+:$$PYTHONPATH}" \
		MMBATCH_PEERS=.device/packages $(PYTHON) -m benchmarks.device work_dirs/check-device

# For check-device with no network. PyYAML alone has a wheel for each version of Python.
device-wheels:
	rm -rf $(WHEELS)
	$(DOWNLOAD) --python-version 3.10 -r requirements/device.txt
	for version in 3.11 3.12 3.13 3.14; do $(DOWNLOAD) --python-version $$version pyyaml || exit; done
