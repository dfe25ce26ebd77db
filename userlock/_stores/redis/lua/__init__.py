"""The scripts, one for each atomic step. Each runs with `common.lua` in front of it."""

from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple


class Script(NamedTuple):
    source: bytes
    sha: bytes


def _load(name: str) -> Script:
    folder = files(__name__)
    source = (folder / "common.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()
    return Script(source, sha1(source, usedforsecurity=False).hexdigest().encode())


ACQUIRE = _load("acquire")
RENEW = _load("renew")
RELEASE = _load("release")
INSPECT = _load("inspect")
EVICT = _load("evict")
PROBE = _load("probe")
