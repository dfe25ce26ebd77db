PYTHON ?= python3
VENV := .venv

.PHONY: demo test

demo: $(VENV)/bin/userlock
	@$(VENV)/bin/userlock demo $(if $(URL),--url '$(URL)')

test: export PATH := $(PATH):$(CURDIR)/.redis/bin
test: $(VENV)/bin/tox
	@.ci/install-redis
	$(VENV)/bin/tox run-parallel --parallel 2 --parallel-no-spinner

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/userlock: setup.cfg | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	@touch $@

$(VENV)/bin/tox: | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet 'tox>=4.21'
