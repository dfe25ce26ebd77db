"""A shop in Django. `USERLOCK_URL=memory:// python examples/django_shop.py runserver`, then:

curl -X POST -H 'Authorization: Bearer demo-token' http://127.0.0.1:8000/buy

The players are in django_shop.sqlite3 beside this file, or in $SHOP_DATABASE. Delete it to start
again. Give gunicorn `--preload`, so that only one process creates the tables.
"""

# ruff: noqa: E402 - REST framework can be imported only once Django is configured
import os
import secrets
import time
from pathlib import Path

from django.conf import settings
from django.core.management import call_command, execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.urls import path

DATABASE_FILE = os.environ.get("SHOP_DATABASE", Path(__file__).with_suffix(".sqlite3"))

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    SECRET_KEY=secrets.token_hex(),
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": DATABASE_FILE}},
    INSTALLED_APPS=[
        "rest_framework",
        "userlock.integrations.django",
        "userlock.integrations.django.tables",
    ],
    MIDDLEWARE=["userlock.integrations.django.UserLockMiddleware"],
    USERLOCK={"URL": os.environ["USERLOCK_URL"], "REGION": "KR", "DATABASE": "default"},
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

from userlock import LockLost, read_only


class Player(models.Model):
    id = models.BigAutoField(primary_key=True)
    token = models.CharField(max_length=64, unique=True)
    gold = models.IntegerField(default=100)
    swords = models.IntegerField(default=0)
    is_authenticated = True

    class Meta:
        app_label = "shop"
        db_table = "players"


class BearerAuthentication(TokenAuthentication):
    keyword = "Bearer"

    def authenticate_credentials(self, key):
        player = Player.objects.filter(token=key).first()
        if player is None:
            raise AuthenticationFailed
        return player, key


class PlayerView(APIView):
    authentication_classes = (BearerAuthentication,)
    permission_classes = (IsAuthenticated,)

    def handle_exception(self, error):
        if isinstance(error, LockLost):  # the lock has failed, and another request committed first
            return Response({"error": "try again"}, status=409)
        return super().handle_exception(error)


class Buy(PlayerView):
    def post(self, request):
        player = request.user
        if player.gold < 100:
            return Response({"error": "not enough gold"}, status=402)
        time.sleep(0.05)  # stands for slower work, during which the second tap arrives
        player.gold -= 100
        player.swords += 1
        player.save()
        return Response({"gold": player.gold, "swords": player.swords})


@read_only
class Profile(PlayerView):
    def get(self, request):
        return Response({"gold": request.user.gold, "swords": request.user.swords})


urlpatterns = [path("buy", Buy.as_view()), path("profile", Profile.as_view())]


def set_up_database():
    """A real project has a migration for its model, and runs `manage.py migrate` itself."""
    call_command("migrate", verbosity=0)
    if Player._meta.db_table not in connection.introspection.table_names():
        with connection.schema_editor() as editor:
            editor.create_model(Player)
    Player.objects.get_or_create(id=1024, token="demo-token")
    connection.close()  # a forked worker must not inherit it


set_up_database()

if __name__ == "__main__":
    execute_from_command_line()
