"""A shop in Django. `USERLOCK_URL=memory:// python examples/django_shop.py runserver`, then:

curl -X POST -H 'Authorization: Bearer demo-token' http://127.0.0.1:8000/buy
"""

# ruff: noqa: E402 - REST framework can be imported only once Django is configured
import os
import secrets
import time
from dataclasses import dataclass

from django.conf import settings
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.urls import path

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    SECRET_KEY=secrets.token_hex(),
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["rest_framework", "userlock.integrations.django"],
    MIDDLEWARE=["userlock.integrations.django.UserLockMiddleware"],
    USERLOCK={"URL": os.environ["USERLOCK_URL"], "REGION": "KR"},
    REST_FRAMEWORK={
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
        "UNAUTHENTICATED_USER": None,
    },
)
app = get_wsgi_application()

from rest_framework.authentication import TokenAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView

from userlock import read_only


@dataclass
class Player:
    pk: int
    gold: int = 100
    swords: int = 0
    is_authenticated = True


players_by_token = {"demo-token": Player(1024)}  # stands for your database


class BearerAuthentication(TokenAuthentication):
    keyword = "Bearer"

    def authenticate_credentials(self, key):
        if key not in players_by_token:
            raise AuthenticationFailed
        return players_by_token[key], key


class PlayerView(APIView):
    authentication_classes = (BearerAuthentication,)
    permission_classes = (IsAuthenticated,)


class Buy(PlayerView):
    def post(self, request):
        player = request.user
        gold = player.gold
        if gold < 100:
            return Response({"error": "not enough gold"}, status=402)
        time.sleep(0.05)  # the database's round trip, in which the second tap arrives
        player.gold, player.swords = gold - 100, player.swords + 1
        return Response({"gold": player.gold, "swords": player.swords})


@read_only
class Profile(PlayerView):
    def get(self, request):
        return Response({"gold": request.user.gold, "swords": request.user.swords})


urlpatterns = [path("buy", Buy.as_view()), path("profile", Profile.as_view())]

if __name__ == "__main__":
    execute_from_command_line()
