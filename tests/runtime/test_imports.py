"""Another thread may be halfway through importing a library that userlock looks for."""

import sys
from types import ModuleType

import pytest

from tests.support import PATCHED, USER


@pytest.mark.skipif(PATCHED, reason="the patch has imported these")
@pytest.mark.parametrize(
    "name", ["greenlet", "gevent._hub_local", "gevent.monkey", "eventlet.patcher"]
)
def test_a_module_that_is_still_empty_counts_as_absent(server, connect, monkeypatch, name):
    with monkeypatch.context() as importing:
        importing.setitem(sys.modules, "eventlet", ModuleType("eventlet"))
        importing.setitem(sys.modules, name, ModuleType(name))
        with connect(server.url).hold(USER) as lease:
            assert lease.locked
    assert not server.client.exists(lease._acquisition.request.key)
