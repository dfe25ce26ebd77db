"""The front door: what a program calls, and the `with` block that it gets."""
