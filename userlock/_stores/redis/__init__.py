"""Locks on a Redis server, a Sentinel service or a cluster."""
