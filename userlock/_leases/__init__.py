"""Leases, and who owns them."""
