"""Names a class, and finds it again without importing anything or running anybody's code."""

import sys
from inspect import getattr_static
from typing import Any

from .errors import Unsupported


def find_imported(module: str, path: str) -> Any:
    """What the dotted `path` names in a module that is already imported, or None."""
    found: object = sys.modules.get(module)
    for part in path.split("."):
        if found is not None:
            # `getattr` would run a module's `__getattr__`, or make a lazy module load.
            found = getattr_static(found, part, None)
    return found


def find_class(name: str) -> Any:
    """The class to which `name_of` gave this name."""
    module, _, path = name.partition(":")
    path, bracket, parameters = path.partition("[")
    found = find_imported(module, path)
    if not issubclass(type(found), type):
        raise Unsupported("a class can't be found by its name")
    if not bracket:
        return found
    wanted = found.__name__ + bracket + parameters
    matches: list[type] = [each for each in type.__subclasses__(found) if each.__name__ == wanted]
    if len(matches) != 1:
        raise Unsupported("a generic class can't be found by its name")
    return matches[0]


def name_of(cls: type) -> str:
    """`module:qualified.name`, provided that this leads back to the same class."""
    # Pydantic's `Page[Item]` is a subclass of `Page` that often is in no module's namespace.
    origin = vars(cls).get("__pydantic_generic_metadata__", {}).get("origin")
    if origin is None or not cls.__name__.startswith(f"{origin.__name__}["):
        origin = cls
    name = f"{origin.__module__}:{origin.__qualname__}{cls.__name__.removeprefix(origin.__name__)}"
    try:
        if find_class(name) is cls:
            return name
    except Unsupported:
        pass
    raise Unsupported(f"the class {cls.__qualname__} can't be found by its name")
