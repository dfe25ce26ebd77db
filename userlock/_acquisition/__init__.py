"""One user's lock from the first try to the release. docs/internals.md has the overview."""
