"""What a user gets from an install, outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.actors import PROGRAMS
from tests.support.manual import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
USE = """
import sys, userlock, userlock.integrations
assert userlock.integrations.__file__.startswith(sys.argv[2])
with userlock.UserLock(sys.argv[1]) as locks, locks.hold(("KR", 1024)) as lease:
    print(lease.locked, userlock.__file__.startswith(sys.argv[2]), "gevent" in sys.modules)
"""


def output_of(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Installed from a git URL, which pip does by way of a wheel."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for name in ("userlock", "integrations"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        output_of(*git, *arguments, cwd=source)
    output_of(*PIP, "install", *OFFLINE, "--target", target, f"git+{source.as_uri()}")
    return target


def test_it_runs_outside_the_checkout_and_at_its_root(installed, server, tmp_path):
    command = [sys.executable, "-c", USE, server.url, installed]
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    assert output_of(*command, env=environment, cwd=tmp_path) == "True True False\n"
    assert output_of(*command, env=environment, cwd=ROOT) == "True False False\n"


def test_every_source_file_is_installed(installed):
    def files_in(package):
        return {p.relative_to(package) for p in package.rglob("*") if p.suffix not in ("", ".pyc")}

    assert files_in(ROOT / "userlock") <= files_in(installed / "userlock")


def test_the_public_types(installed, tmp_path):
    shutil.copy(PROGRAMS / "typed_usage.py", tmp_path)
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    command = [sys.executable, "-m", "mypy", "--strict", "typed_usage.py"]
    assert output_of(*command, env=environment, cwd=tmp_path).startswith("Success")
