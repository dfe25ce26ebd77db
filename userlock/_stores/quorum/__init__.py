"""Redlock: a lock is held while a majority of independent servers say so."""
