import os
import re
import shutil
import subprocess

from tests.support.command import USERLOCK


def demo(*arguments, path):
    environment = {**os.environ, "PATH": str(path)}
    command = [USERLOCK, "demo", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def assert_only_the_lock_balances_the_books(result, *, processes):
    assert (result.returncode, result.stderr) == (0, "")
    without, locked = re.findall(r"gold spent: (\d+), items granted: (\d+)", result.stdout)
    assert int(without[1]) * 100 > int(without[0])
    assert locked == ("300", "3")
    assert len(set(re.findall(r"pid (\d+)", result.stdout))) == processes
    assert re.search(r"\| *\.+#+ *\| refused", result.stdout)


def test_with_a_throwaway_server(tmp_path):
    program = shutil.which(os.environ.get("REDIS_SERVER", "redis-server"))
    (tmp_path / "redis-server").symlink_to(program)
    result = demo(path=tmp_path)
    assert_only_the_lock_balances_the_books(result, processes=2)
    assert "throwaway redis-server" in result.stdout


def test_with_a_url(server, tmp_path):
    assert_only_the_lock_balances_the_books(demo("--url", server.url, path=tmp_path), processes=2)
    assert {key.split(b":")[0] for key in server.client.scan_iter()} == {b"{UserLockDemo"}


def test_without_a_server(tmp_path):
    result = demo(path=tmp_path)
    assert_only_the_lock_balances_the_books(result, processes=1)
    assert "memory://" in result.stdout


def test_a_server_that_is_down_gives_one_line(own_server, tmp_path):
    own_server.stop()
    result = demo("--url", own_server.url.replace("//", "//:hunter2@"), path=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "unavailable" in result.stderr
    assert "hunter2" not in result.stderr
