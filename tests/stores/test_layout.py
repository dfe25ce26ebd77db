"""The connections know nothing of the lock's protocol."""

import re

from tests.support.manual import ROOT


def test_the_transport_imports_nothing_from_the_folder_above():
    sources = [*(ROOT / "userlock/_stores/redis/transport").glob("*.py")]
    assert len(sources) > 10
    assert [each.name for each in sources if re.search(r"from \.\.[^.]", each.read_text())] == []
