"""The other end of `tests.support.actors.Program`."""

import json
import os
import select
import sys

arguments = [json.loads(argument) for argument in sys.argv[1:]]


def say(message):
    os.write(1, json.dumps(message).encode() + b"\n")


def listen():
    """The next message. Exits if the test has gone."""
    line = b""
    while not line.endswith(b"\n"):
        select.select([0], [], [])  # lets greenlets run
        byte = os.read(0, 1)
        if not byte:
            os._exit(1)
        line += byte
    return json.loads(line)
