"""Ways to take a running server out of service."""

from userlock import Decision

from . import OTHER, until
from .actors import visit

OPEN = Decision.FAIL_OPEN


def until_healthy(locks):
    until(lambda: not visit(locks, OTHER, on_unavailable=OPEN).degraded)


def out_of_memory(server):
    server.client.config_set("maxmemory", 1)


def busy(server):
    server.client.config_set("lua-time-limit", 1)
    server.spinner = server.new_client().connection_pool.make_connection()
    server.spinner.send_command("EVAL", "while true do end", 0)
    until(lambda: b"slow script" in server.log().lower())
