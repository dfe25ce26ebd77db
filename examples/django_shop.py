"""A shop in Django. `USERLOCK_URL=memory:// python examples/django_shop.py runserver`, then:

curl -X POST -H 'Authorization: Bearer demo-token' http://127.0.0.1:8000/buy

To buy gold by card, open http://127.0.0.1:8000/checkout?token=demo-token in a browser. The payment
times out. Reload as often as you like: the order is finished, and the card is charged once.

The players are in django_shop.sqlite3 beside this file, or in $SHOP_DATABASE. Delete it to start
again. Give gunicorn `--preload`, so that only one process creates the tables.
"""

# ruff: noqa: E402 - REST framework can be imported only once Django is configured
import os
import secrets
import time
from pathlib import Path
from uuid import uuid4

from django.conf import settings
from django.core.management import call_command, execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.db import connection, models, transaction
from django.http import HttpResponse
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

from userlock import LockLost, Once, locking, read_only


class Player(models.Model):
    id = models.BigAutoField(primary_key=True)
    token = models.CharField(max_length=64, unique=True)
    gold = models.IntegerField(default=100)
    swords = models.IntegerField(default=0)
    is_authenticated = True

    class Meta:
        app_label = "shop"
        db_table = "players"


class Order(models.Model):
    id = models.BigAutoField(primary_key=True)
    player = models.ForeignKey(Player, models.CASCADE)
    form_key = models.CharField(max_length=255)
    paid = models.BooleanField(default=False)

    class Meta:
        app_label = "shop"
        db_table = "orders"
        unique_together = ("player", "form_key")


class BearerAuthentication(TokenAuthentication):
    keyword = "Bearer"

    def authenticate(self, request):
        # A real shop gives a browser a session cookie, and keeps tokens out of its URLs.
        token = request.query_params.get("token")
        return self.authenticate_credentials(token) if token else super().authenticate(request)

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
            return Response({"error": "try again"}, status=503)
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


FORM = """<form method="post">
<input type="hidden" name="form_key" value="{key}"><button>Buy 100 gold by card</button>
</form>"""
charges = {}


def charge_card(idempotency_key):
    """Stands for a payment provider, which charges once for each key. Its first reply is lost."""
    if idempotency_key not in charges:
        charges[idempotency_key] = f"charge-{len(charges) + 1}"
        raise TimeoutError
    return charges[idempotency_key]


def finish_order(request):
    """A repeat runs this in place of the view, if the order was committed but not answered."""
    player = request.user
    order = Order.objects.get(player=player, form_key=form_key(request))
    try:
        charge = charge_card(idempotency_key=f"{order.player_id}/{order.form_key}")
    except TimeoutError:  # a 5xx is not kept as the answer
        return Response({"error": "the payment timed out, so send the form again"}, status=504)
    if not order.paid:  # a worker may have died between this commit and its answer
        order.paid = True
        player.gold += 100
        with transaction.atomic():
            order.save()
            player.save()
    return Response({"gold": player.gold, "charge": charge})


def form_key(request):
    return request.POST.get("form_key")


class Checkout(PlayerView):
    @read_only
    def get(self, request):
        # The key is new each time, so that each form is a new order.
        return HttpResponse(FORM.format(key=uuid4()))

    @locking(once=Once(form_key, required=True, recover=finish_order))
    def post(self, request):
        # This commits before the payment, so that no charge is ever without an order.
        Order.objects.create(player=request.user, form_key=form_key(request))
        return finish_order(request)


urlpatterns = [
    path("buy", Buy.as_view()),
    path("profile", Profile.as_view()),
    path("checkout", Checkout.as_view()),
]


def set_up_database():
    """A real project has migrations for its models, and runs `manage.py migrate` itself."""
    call_command("migrate", verbosity=0)
    for model in (Player, Order):
        if model._meta.db_table not in connection.introspection.table_names():
            with connection.schema_editor() as editor:
                editor.create_model(model)
    Player.objects.get_or_create(id=1024, token="demo-token")
    connection.close()  # a forked worker must not inherit it


set_up_database()

if __name__ == "__main__":
    execute_from_command_line()
