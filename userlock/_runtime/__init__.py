"""Threads, greenlets and forks: all that userlock knows about where it runs."""
