"""Configures Django for this process. Import it before REST framework or a model."""

import sys

from .conftest import APPS

sys.path.append(str(APPS))

from bank.project import MIDDLEWARE, application

application("memory://", folder="not chosen yet")

__all__ = ["MIDDLEWARE"]
