"""The scripts, one for each atomic step. A line `--[[ name.lua ]]` stands for that file."""

import re
from hashlib import sha1
from importlib.resources import files

from ..transport.wire import Script


def _read(name: str) -> str:
    text = (files(__name__) / name).read_text()
    return re.sub(r"^--\[\[ (\w+\.lua) \]\]$", lambda match: _read(match[1]), text, flags=re.M)


def _load(name: str) -> Script:
    source = _read(f"{name}.lua").encode()
    return Script(source, sha1(source, usedforsecurity=False).hexdigest().encode())


ACQUIRE = _load("acquire")
RENEW = _load("renew")
RECLAIM = _load("reclaim")
START_GRACE = _load("start_grace")
KEEP_ALIVE = _load("keep_alive")
RELEASE = _load("release")
INSPECT = _load("inspect")
EVICT = _load("evict")
PROBE = _load("probe")
