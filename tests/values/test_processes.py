"""Answers and digests cross between processes, and a signal handler's error passes through."""

import itertools
import json
import os
import subprocess
import sys
from datetime import datetime

import pytest

from examples.game import game_pb2
from tests.support.interrupts import Interrupter
from tests.support.manual import ROOT
from userlock._values.answers import decode, encode
from userlock._values.arguments import digest_of_argument

from . import samples

REPLAY = """
import json, sys
from tests.values.samples import not_json
from userlock._values.answers import decode
from userlock._values.arguments import digest_of_argument
values = not_json()
assert [decode(text) for text in json.load(sys.stdin)] == values
print(json.dumps([digest_of_argument(value) for value in values]))
"""
ALONE = """
import json, sys
from userlock._values.answers import decode, encode
from userlock._values.arguments import digest_of_argument
assert decode(encode({1: (2,)})) == {1: (2,)} and digest_of_argument(object()) is None
for text in json.load(sys.stdin):
    try:
        print(decode(text))
    except ValueError:
        pass
print(json.dumps([name for name in sys.modules if name.startswith(("pydantic", "google.proto"))]))
"""


def output_of(program, values, **environment):
    result = subprocess.run(
        [sys.executable, "-c", program],
        input=json.dumps([encode(value) for value in values]),
        env={**os.environ, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("seed", ["1", "2"])
def test_another_process_agrees(seed):
    digests = [digest_of_argument(value) for value in samples.not_json()]
    assert None not in digests
    assert output_of(REPLAY, samples.not_json(), PYTHONHASHSEED=seed) == digests


def test_neither_pydantic_nor_protobuf_is_imported():
    wallet = samples.Wallet(gold=1, opened="2024-01-01T00:00:00Z")
    assert output_of(ALONE, [wallet, wallet.opened, game_pb2.Buy()]) == []


@pytest.mark.parametrize("error", [Exception, RuntimeError, TimeoutError])
@pytest.mark.parametrize("function", [encode, decode, digest_of_argument])
def test_a_signal_handlers_error_passes_through(function, error):
    def time_is_up():
        raise error

    moment = datetime(2024, 1, 1, tzinfo=samples.BERLIN)
    value = samples.Order([samples.Access(3), moment, game_pb2.Buy()])
    given = encode(value) if function is decode else value
    for nth in itertools.count():
        interrupter, raised = Interrupter(nth, time_is_up), None
        try:
            sys.setprofile(interrupter)
            function(given)
        except Exception as caught:
            raised = type(caught)
        finally:
            sys.setprofile(None)
        assert raised is (error if interrupter.fired else None)
        if not interrupter.fired:
            assert nth > 50
            return
