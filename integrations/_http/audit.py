"""The lines of an HTTP adapter's audit."""

METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE")


def audit_lines(route: str, kinds: dict[str, str]) -> list[tuple[str, str]]:
    """`kinds` says how each method is locked, and under "*" how any other is.

    A method gets no line if the reader can infer it: HEAD from GET, and any method from "*".
    """
    inferred = dict.fromkeys(METHODS, kinds.get("*")) | {"HEAD": kinds.get("GET")}
    return [(f"{m} {route}", kind) for m, kind in kinds.items() if kind != inferred.get(m)]
