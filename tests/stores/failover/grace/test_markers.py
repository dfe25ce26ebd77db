"""The key in which a primary keeps its grace."""

import pytest

from tests.support import USER, until
from tests.support.actors import visit
from tests.support.checks import RIGHTS, url_with_rights
from tests.support.takeovers import ENDLESS
from userlock import LockUsageError


def test_a_second_promotion_in_the_same_primarys_place_has_its_own_grace(
    server, own_server, connect
):
    def promote():
        own_server.client.replicaof(*server.address)
        until(lambda: own_server.client.info("replication")["master_link_status"] == "up")
        server.client.set("news", 1, ex=60)
        until(lambda: own_server.client.exists("news"))
        own_server.client.replicaof("NO", "ONE")
        server.client.delete("news")

    server.client.config_set("repl-diskless-sync-delay", 0)
    promote()
    visit(connect(own_server.url, grace=0.01))
    (marker,) = own_server.client.keys("*:grace")
    server.client.set(marker, own_server.client.get(marker), ex=60)
    promote()
    assert connect(own_server.url, grace=ENDLESS).inspect(USER).grace > 1


def test_an_acl_that_lacks_it_is_told_which_key_to_allow(own_server, connect):
    url = url_with_rights(own_server, RIGHTS.replace("Lock:*", "Lock:KR:*"))
    with pytest.raises(LockUsageError, match=r"needs the key \{GlobalUserLock:0\}:grace"):
        visit(connect(url, grace=2))
