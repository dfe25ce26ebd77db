"""The HTTP adapters' answers and their header, for a framework in which you use `guard`."""

from ._http.keys import idempotency_key
from ._http.problems import ERRORS, Problem, problem_for

__all__ = ["ERRORS", "Problem", "idempotency_key", "problem_for"]
