PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),$(BIN)/uv)
# Where Python may not write bytecode, every process would otherwise compile torch again.
INSTALL := "$(UV)" pip install --quiet --compile-bytecode --python $(BIN)/python
COMPILE := $(BIN)/python -m compileall -q approx analysis al_experiments paper_figures evibald
# Stamp files: the environment, then the package alone, then the package with every extra.
VENV := .venv/.created
RUNTIME := .venv/.installed-runtime
DEVELOPMENT := .venv/.installed-development

.PHONY: report test lint docs results deep-test faults coefficients constraints

report: $(RUNTIME)
	$(BIN)/evibald reproduce --out report

# Idle OpenMP and BLAS threads would spin, and take time from the other process.
test: $(DEVELOPMENT)
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_THREAD_TIMEOUT=4 \
		$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: $(DEVELOPMENT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(DEVELOPMENT)
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

results: $(RUNTIME)
	$(BIN)/python scripts/write_results.py

deep-test: $(DEVELOPMENT)
	HYPOTHESIS_PROFILE=deep $(BIN)/python -m pytest tests/approx

faults: $(DEVELOPMENT)
	$(BIN)/python scripts/plant_faults.py

coefficients: $(DEVELOPMENT)
	$(BIN)/python scripts/fit_coefficients.py > approx/dirichlet/coefficients.py
	$(BIN)/ruff format approx/dirichlet/coefficients.py

constraints: $(VENV)
	"$(UV)" pip compile pyproject.toml --quiet --upgrade --extra dev --no-annotate \
		--python $(BIN)/python --custom-compile-command "make constraints" --output-file constraints.txt

$(VENV): .python-version
	@$(PYTHON) scripts/check_python_version.py
	$(PYTHON) -m venv --clear .venv
	test -x "$(UV)" || $(BIN)/python -m pip install --quiet uv
	touch $@

$(RUNTIME): $(VENV) pyproject.toml constraints.txt
	$(INSTALL) --constraint constraints.txt --editable .
	$(COMPILE)
	touch $@

$(DEVELOPMENT): $(VENV) pyproject.toml constraints.txt
	$(INSTALL) --constraint constraints.txt --editable ".[dev]"
	$(COMPILE)
	touch $@ $(RUNTIME)
