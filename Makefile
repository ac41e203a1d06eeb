# Every target makes .venv by itself.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
UPSTREAM := .venv-upstream/.ready

.PHONY: demo test test-install test-cases lint docs bench model clean

demo: $(READY)  ## Simulate a survey, annotate it and write the report, in demo/
	$(BIN)/hetdex-cnn demo demo --overwrite

test: $(READY) $(UPSTREAM)  ## The default suite
	$(BIN)/pytest -q -n 2 --dist loadfile

test-install: $(READY) $(UPSTREAM)  ## The slow tests: the manual's examples, and installs from a wheel and a git URL
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

test-cases: $(READY)  ## The reference cases in ../shared, where they are at hand
	if [ -d ../shared/cases ]; then $(BIN)/pytest -q -n 2 -p no:cacheprovider ../shared/cases; fi

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)  ## The manual, in docs/_build
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

bench: $(READY) $(UPSTREAM)  ## Every benchmark; name some with ONLY="inference cutouts"
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

model: $(READY)  ## Train and calibrate the bundled models
	$(BIN)/hetdex-cnn simulate build/model/train --seed 1001 --cutouts 32000 --overwrite
	$(BIN)/hetdex-cnn simulate build/model/fresh --seed 1002 --cutouts 40000 --overwrite
	$(call bundle,synthetic,--arch paper)
	$(call bundle,synthetic-fibers,--arch fibers)

define bundle
$(BIN)/hetdex-cnn train build/model/train/cutouts.h5 --labels build/model/train/truth.fits \
	$(2) --recipe tuned -o build/model/$(1) --overwrite
$(BIN)/hetdex-cnn calibrate build/model/fresh/source_catalog.fits --cutouts build/model/fresh/cutouts.h5 \
	--labels build/model/fresh/truth.fits --model build/model/$(1) -o hetdex_cnn/model/bundled/$(1) --overwrite
rm hetdex_cnn/model/bundled/$(1)/reliability.png
endef

clean:
	rm -rf .venv .venv-upstream build demo docs/_build

$(READY): setup.cfg constraints.txt entry_points/entry_points.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,dask]'
	touch $@

# The tests' oracle: the real hetdex-api, on the numpy 1.26 that the collaboration runs.
$(UPSTREAM): setup.cfg entry_points/entry_points.cfg tests/upstream/requirements.txt
	$(PYTHON) -m venv .venv-upstream
	.venv-upstream/bin/pip install -q -r tests/upstream/requirements.txt -e .
	touch $@
