"""The recipes for packet servers and Celery work as pasted."""

import subprocess

from tests.support import PATIENCE
from tests.support.actors import Holder

CHUNKS = """
import time
from tasks import deliver

job = deliver.chunks([(1, "a"), (1024, "b"), (2, "c"), (3, "d")], 3)()
while job[0].state == "PENDING":
    time.sleep(0.05)
print(job[0].state, flush=True)
print([[answer[-1] for answer in chunk] for chunk in job.get(40)], flush=True)
"""


def test_the_pipeline_recipe(paste, run_python):
    paste("packets.md")
    run_python("packets.py")  # which has its own assertions


def test_the_celery_recipe(paste, run_python, python, server, locks, tmp_path):
    paste("celery.md")
    tasks = tmp_path / "tasks.py"
    tasks.write_text(tasks.read_text().replace('region="KR"', 'region="KR", wait=0'))
    python("-m", "celery", "--quiet", "--app", "tasks", "worker", "--concurrency", 1, cwd=tmp_path)
    job = f"from tasks import deliver; print(deliver.delay(1024, 'sword').get({2 * PATIENCE}))"
    assert "delivered one sword" in run_python("-c", job)

    with Holder(locks):
        sender = python("-c", CHUNKS, cwd=tmp_path, stdout=subprocess.PIPE)
        assert sender.stdout.readline() == "RETRY\n"
    assert sender.stdout.readline() == "[['a', 'b', 'c'], ['d']]\n"
    server.client.delete(*server.client.keys("_kombu*"), "unacked", "unacked_index")
