PYTHON ?= python3
VENV := .venv

.PHONY: demo test

demo: $(VENV)/bin/userlock
	@$(VENV)/bin/userlock demo $(if $(URL),--url '$(URL)')

# pyenv's shims hide every Python but the active one, and tox should find them all.
PYENV_PYTHONS = $(shell for bin in "$$(pyenv root 2>/dev/null)"/versions/3.1[1-4]*/bin; do \
	[ -d "$$bin" ] && printf ':%s' "$$bin"; done)

# PostgreSQL won't run as root, and the user that it runs as instead may not reach this folder.
SERVERS := $(if $(filter 0,$(shell id -u)),/opt/userlock-test-servers,$(CURDIR)/.servers)

test: export PATH := $(PATH):$(SERVERS)/bin$(PYENV_PYTHONS)
test: $(VENV)/bin/tox
	@.ci/install-servers '$(SERVERS)'
	$(VENV)/bin/tox run-parallel --parallel 6 --parallel-no-spinner

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/userlock: setup.cfg Makefile | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[sqlalchemy]'
	@touch $@

$(VENV)/bin/tox: | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet 'tox>=4.21'
