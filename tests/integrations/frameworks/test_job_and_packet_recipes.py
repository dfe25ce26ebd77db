"""The recipes for packet servers and Celery work as pasted."""

from tests.support import PATIENCE


def test_the_pipeline_recipe(paste, run_python):
    paste("packets.md")
    run_python("packets.py")  # which has its own assertions


def test_the_celery_recipe(paste, run_python, python, server, tmp_path):
    paste("celery.md")
    python("-m", "celery", "--quiet", "--app", "tasks", "worker", "--concurrency", 1, cwd=tmp_path)
    job = f"from tasks import deliver; print(deliver.delay(1024, 'sword').get({2 * PATIENCE}))"
    assert "delivered one sword" in run_python("-c", job)
    server.client.delete(*server.client.keys("_kombu*"), "unacked", "unacked_index")
