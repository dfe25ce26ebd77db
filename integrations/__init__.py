"""The home of framework adapters, which build on userlock's public API alone."""
