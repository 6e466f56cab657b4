# uv finds or fetches Python 3.14 and keeps .venv in step with pyproject.toml. Without a uv on the PATH, one goes in .tools.
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
TOOLS := $(filter .tools/%,$(UV))

.PHONY: demo test test-unit lint

demo: $(TOOLS)
	$(UV) run --no-dev etude demo $(ARGS)

test: $(TOOLS)
	$(UV) run pytest $(ARGS)

test-unit: $(TOOLS)
	$(UV) run pytest -m "not e2e" $(ARGS)

lint: $(TOOLS)
	$(UV) run ruff check
	$(UV) run ruff format --check
	$(UV) run mypy
	$(UV) run lint-imports

# Run from /, where pyenv does not insist on this directory's .python-version.
.tools/bin/uv:
	cd / && python3 -m pip install --quiet --target "$(CURDIR)/.tools" uv
