import time

from django.db.transaction import non_atomic_requests
from django.http import HttpResponse
from django.urls import path
from rest_framework.decorators import api_view

from userlock import read_only


def credit(request):
    gold = request.user.gold
    time.sleep(0.002)
    request.user.gold = gold + 1
    request.user.save(update_fields=["gold"])
    return HttpResponse()


urlpatterns = [
    path("session", credit),
    path("token", api_view()(credit)),
    # In a transaction, SQLite would refuse the conflicting write that other databases accept.
    path("unlocked", non_atomic_requests(read_only(api_view()(credit)))),
]
