"""Configures Django for this process. Import it before REST framework or a model."""

import sys

from .web import APPS

sys.path.append(str(APPS))

from bank.project import MIDDLEWARE, application
from django.contrib.auth import get_user_model
from django.http import HttpResponse

application("memory://", folder="not chosen yet")

__all__ = ["MIDDLEWARE", "TOKEN", "gold", "ok"]


TOKEN = {"Authorization": "Token secret"}


def gold():
    return get_user_model().objects.get().gold


def ok(request, **arguments):
    return HttpResponse()
