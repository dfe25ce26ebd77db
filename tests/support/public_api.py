"""Lists the public API, with each function's parameters."""

import enum
import inspect
import pkgutil
from importlib import import_module

from . import django_project  # noqa: F401  (Django's adapter needs its settings)
from .manual import ROOT

LISTING = ROOT / "tests" / "project" / "public_api.txt"
MODULES = [
    f"{package}.{each.name}"
    for package, folder in [("userlock", "userlock"), ("userlock.integrations", "integrations")]
    for each in pkgutil.iter_modules([ROOT / folder])
    if not each.name.startswith("_") and each.name != "pytest"
]
MODULES = ["userlock", *sorted(MODULES)]


def listing():
    modules = map(import_module, MODULES)
    names = [(f"{m.__name__}.{name}", getattr(m, name)) for m in modules for name in m.__all__]
    return [line for name, value in names for line in _described(name, value)]


def _described(name, value):
    if inspect.isfunction(value):
        return [f"{name}({_parameters(value)})"]
    if not (isinstance(value, type) and _is_ours(value)):
        return [name]
    if issubclass(value, enum.Enum):
        return [f"{name}.{each.name}" for each in value]
    members = {**dict.fromkeys(inspect.get_annotations(value)), **vars(value)}
    lines = [f"class {name}({', '.join(each.__name__ for each in value.__bases__)})"]
    for member, found in sorted(members.items()):
        if member == "__init__" or not member.startswith("_"):
            function = getattr(found, "__func__", found)
            lines += _described(f"{name}.{member}", function if inspect.isfunction(function) else 0)
    return lines


def _is_ours(kind):
    return kind.__module__.startswith("userlock")


def _parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    # The text of other defaults differs between Pythons, or holds an address.
    plain = (type(None), bool, int, float, str, tuple)
    bare = [
        p if p.default is p.empty or type(p.default) in plain else p.replace(default=...)
        for p in bare
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "...")


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
