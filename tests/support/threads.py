"""Counts the threads that userlock has started during a test."""

import sys

started = set()


def background_threads():
    """Native threads don't show in `threading.enumerate()`."""
    return len(started & sys._current_frames().keys())
