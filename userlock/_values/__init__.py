"""The values that once handles: answers, which are stored, and arguments, which are compared."""
