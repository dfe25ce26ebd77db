"""Locks on one Redis server."""
