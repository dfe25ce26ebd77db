"""The code of earlier commits, to run beside the present code, and a name for the present code."""

import hashlib
import subprocess

from .manual import ROOT

RELEASE = "8a5b4d5"
RELEASE_0_2 = "551e94e"


def unpack(commit, folder):
    """Returns `folder`, with that commit's `userlock/` in it as it would be installed."""
    for source, target in (("userlock", "userlock"), ("integrations", "userlock/integrations")):
        archive = subprocess.check_output(["git", "archive", f"{commit}:{source}"], cwd=ROOT)
        (folder / target).mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder / target, check=True)
    return folder


def code_version(tests):
    """The last commit that changed the product or these tests, and a digest of any later edits."""
    sources = ["--", "userlock", "integrations", "tests/support", tests]
    commit = git("log", "-1", "--format=%h", "--abbrev=10", *sources).strip()
    edits = git("status", "--porcelain", *sources) + git("diff", "HEAD", *sources)
    return f"{commit}-edited-{hashlib.sha256(edits.encode()).hexdigest()[:8]}" if edits else commit


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)
