from types import SimpleNamespace

import pytest

from userlock._cli import main


@pytest.fixture
def userlock(capsys, monkeypatch, caplog):
    """Runs the command inside this process."""
    caplog.set_level("WARNING", "userlock")  # and restores the level, which the command changes
    monkeypatch.delenv("USERLOCK_URL", raising=False)

    def run(*words):
        monkeypatch.setattr("sys.argv", ["userlock", *map(str, words)])
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
