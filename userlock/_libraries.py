"""The libraries whose data a hold covers with no setting. Each is hooked when it is imported."""

from functools import partial
from importlib import import_module

from ._log import log
from ._runtime.imports import when_imported

# A library's module, and the module of ours that installs its hooks as it is imported.
_HOOKS = {
    "sqlalchemy": "sqlalchemy_engine",
    "sqlalchemy.orm": "sqlalchemy_orm",
    "django.db.backends.signals": "django_connections",
    "django.db.models": "django_models",
    "django.contrib.sessions.backends.base": "django_sessions",
    "flask_session": "flask_sessions",
}


def hook_libraries() -> None:
    """This can't wait for the first hold, as a request loads its user before that."""
    for library, hooks in _HOOKS.items():
        when_imported(library, partial(_install, library, hooks))


def _install(library: str, hooks: str) -> None:
    try:
        import_module(f"userlock.integrations._hooks.{hooks}")
    except Exception as error:  # the application must still be able to import its library
        log.warning(
            "holds do not cover the data of %s, so load it inside the hold and commit it there: %r",
            library,
            error,
        )
