"""The errors that say something about a value, and not about the process that handles it."""

from decimal import DecimalException


class Unsupported(ValueError):
    """A value can't be stored, rebuilt or compared. The message names the cause, never the data."""


# `Exception` would also catch what a signal handler raises, such as a job's time limit.
# So would `OSError`, which includes `TimeoutError`, and `RuntimeError`.
VALUE_ERRORS = (
    AttributeError,
    DecimalException,
    LookupError,
    NotImplementedError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)
