"""The installed `userlock` command."""

import sysconfig
from pathlib import Path

USERLOCK = Path(sysconfig.get_path("scripts"), "userlock")
