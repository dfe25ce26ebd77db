"""The file in which every process of a run writes down what it sees, one event to a line."""

import json
import os
import time


class History:
    def __init__(self, path):
        self.path = path
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        self._events, self._offset = [], 0

    def note(self, kind, **facts):
        """One write, so that neither a kill nor another process can split the line."""
        event = {"kind": kind, "at": time.monotonic(), **facts}
        os.write(self._file, json.dumps(event).encode() + b"\n")

    def read(self):
        """All events so far. For one thread only."""
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(lines + newline)
        self._events += map(json.loads, lines.splitlines())
        return self._events
