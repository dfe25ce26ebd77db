"""Counts the threads that userlock has started during a test."""

from userlock._runtime import native

started = set()


def background_threads():
    """Native threads don't show in `threading.enumerate()`."""
    frames = native.current_frames()
    return sum(not _is_of_gevents_pool(frames[each]) for each in started & frames.keys())


def _is_of_gevents_pool(frame):
    """Such a thread may have been given the id of one of ours that has ended."""
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals["__name__"] == "gevent.threadpool"
