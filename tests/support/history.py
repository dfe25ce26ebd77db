"""The code of earlier commits, to run beside the present code."""

import subprocess

from .manual import ROOT

RELEASE = "8a5b4d5"


def unpack(commit, folder):
    """Returns `folder`, with that commit's `userlock/` in it."""
    archive = subprocess.check_output(["git", "archive", commit, "userlock"], cwd=ROOT)
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder
