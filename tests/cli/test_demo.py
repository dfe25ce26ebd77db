import os
import re
import shutil
import subprocess
import sys

from tests.support.command import USERLOCK


def demo(*arguments, path):
    environment = {**os.environ, "PATH": str(path)}
    command = [USERLOCK, "demo", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def demo_after(script, *, path):
    """Runs the demo on memory://, in a Python that has run `script` first."""
    main = "import sys; from userlock._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", f"{script}\n{main}", "demo"]
    environment = {**os.environ, "PATH": str(path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def scenes_in(output):
    return re.split(r"\nScene \d", output)[1:]


def books_in(scene):
    return re.findall(r"gold spent: (\d+), items granted: (\d+)", scene)


def assert_only_the_lock_balances_the_books(scene, *, processes):
    without, locked = books_in(scene)
    assert int(without[1]) * 100 > int(without[0])
    assert locked == ("300", "3")
    assert len(set(re.findall(r"pid (\d+)", scene))) == processes
    assert re.search(r"\| *\.+#+ *\| refused", scene)


def assert_every_scene_plays(result, *, processes):
    assert (result.returncode, result.stderr) == (0, "")
    double_tap, paused_holder, lost_reply = scenes_in(result.stdout)
    assert_only_the_lock_balances_the_books(double_tap, processes=processes)
    assert books_in(paused_holder) == [("100", "2"), ("100", "1")]
    assert paused_holder.count("LockLost") == 1
    assert ("SIGSTOP" if processes > 1 else "max_hold") in paused_holder
    assert books_in(lost_reply) == [("200", "2"), ("100", "1")]
    assert re.findall(r"(\d+) gold left", lost_reply) == ["200", "100", "200", "200"]
    assert re.findall(r"-> (.*)", lost_reply) == ["WRONG CHARGE, 1 ordered", "the books balance"]


def test_with_a_throwaway_server(tmp_path):
    program = shutil.which(os.environ.get("REDIS_SERVER", "redis-server"))
    (tmp_path / "redis-server").symlink_to(program)
    result = demo(path=tmp_path)
    assert_every_scene_plays(result, processes=2)
    assert "throwaway redis-server" in result.stdout


def test_with_a_url(server, tmp_path):
    assert_every_scene_plays(demo("--url", server.url, path=tmp_path), processes=2)
    assert {key.split(b":")[0] for key in server.client.scan_iter()} == {b"{UserLockDemo"}


def test_without_a_server(tmp_path):
    result = demo(path=tmp_path)
    assert_every_scene_plays(result, processes=1)
    assert "memory://" in result.stdout


def test_without_sqlalchemy_one_line_replaces_the_later_scenes(tmp_path):
    result = demo_after("import sys; sys.modules['sqlalchemy'] = None", path=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert_only_the_lock_balances_the_books(result.stdout, processes=1)
    (hint,) = [line for line in result.stdout.splitlines() if "Scene 2" in line]
    assert "pip install 'sqlalchemy>=2'" in hint


def test_it_fails_if_checked_commits_let_a_double_spend_through(tmp_path):
    script = "from userlock.adapter import Transaction; Transaction.before_commit = lambda *_: None"
    result = demo_after(script, path=tmp_path)
    assert (result.returncode, result.stderr) == (1, "")
    assert books_in(scenes_in(result.stdout)[1])[-1] == ("100", "2")


def test_it_fails_if_once_lets_a_retry_buy_again(tmp_path):
    script = """
from userlock import UserLock
guard = UserLock.guard
UserLock.guard = lambda *arguments, once=None, **options: guard(*arguments, **options)
"""
    result = demo_after(script, path=tmp_path)
    assert (result.returncode, result.stderr) == (1, "")
    assert books_in(result.stdout)[-1] == ("200", "2")


def test_a_server_that_is_down_gives_one_line(own_server, tmp_path):
    own_server.stop()
    result = demo("--url", own_server.url.replace("//", "//:hunter2@"), path=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "unavailable" in result.stderr
    assert "hunter2" not in result.stderr
