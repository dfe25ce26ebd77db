"""Test runs that go side by side must not start their servers on the same port."""

import subprocess
import sys

import pytest

from tests.support.manual import ROOT
from tests.support.server import free_port


def test_a_port_that_was_given_out_goes_to_nobody_else_though_nothing_listens_on_it():
    port = free_port()
    with pytest.raises(LookupError):
        free_port([port])

    program = f"from tests.support.server import free_port; free_port([{port}])"
    other = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert b"LookupError: every port is taken" in other.stderr
