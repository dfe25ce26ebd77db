"""The acquisitions that still need this process's background work."""

from .._runtime.process import PerProcess
from .acquisition import Acquisition

unfinished: PerProcess[dict[Acquisition, object]] = PerProcess(dict)
"""Each acquisition with its manager, from before its first try until its release."""
