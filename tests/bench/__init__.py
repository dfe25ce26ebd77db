"""userlock beside its peers: `tox -e bench`, or `python -m tests.bench --help`."""
