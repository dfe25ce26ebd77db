import time

PATIENCE = 60


def wait_for(what, condition):
    """Like `tests.support.until`, but it polls so seldom that the workers keep the processor."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
        time.sleep(0.05)
    return value
