"""A seeded fault campaign: `tox -e chaos`, or `python -m tests.chaos --help`."""
