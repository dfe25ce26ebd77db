"""A redis-server that lives for one `with` block."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STARTUP_SECONDS = 10


@contextmanager
def throwaway_redis(program: str, folder: Path) -> Iterator[str]:
    """Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = folder / "redis.log"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with log.open("wb") as output:
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + STARTUP_SECONDS
        while b"Ready to accept connections" not in log.read_bytes():
            if server.poll() is not None or time.monotonic() > deadline:
                last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise OSError(f"{program} did not start: {last_words}")
            time.sleep(0.01)
        yield f"redis://127.0.0.1:{port}/0"
    finally:
        server.terminate()
        server.wait()
