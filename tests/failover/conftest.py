from contextlib import ExitStack

import pytest


@pytest.fixture
def start_fleet(tmp_path):
    with ExitStack() as stack:
        yield lambda kind, *arguments, **keywords: stack.enter_context(
            kind(tmp_path, *arguments, **keywords)
        )
