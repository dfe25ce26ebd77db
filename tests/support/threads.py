"""Counts the threads that userlock has started during a test."""

from userlock._runtime.native import current_frames

started = set()


def background_threads():
    """Native threads don't show in `threading.enumerate()`."""
    return len(started & current_frames().keys())
