from django.contrib.auth.models import AbstractUser
from django.db import models


class Player(AbstractUser):
    gold = models.IntegerField(default=0)
