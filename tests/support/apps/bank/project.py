from django.conf import settings
from django.core.wsgi import get_wsgi_application

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.http.ConditionalGetMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "userlock.integrations.django.UserLockMiddleware",
]


def application(url, folder):
    apps = ["auth", "contenttypes", "sessions"]
    settings.configure(
        ALLOWED_HOSTS=["*"],
        SECRET_KEY="for tests",
        ROOT_URLCONF="bank.urls",
        AUTH_USER_MODEL="bank.Player",
        DEFAULT_AUTO_FIELD="django.db.models.AutoField",
        INSTALLED_APPS=[
            *[f"django.contrib.{name}" for name in apps],
            *["rest_framework", "rest_framework.authtoken", "bank", "userlock.integrations.django"],
        ],
        MIGRATION_MODULES=dict.fromkeys([*apps, "authtoken"]),
        DATABASES={
            "default": {
                "ENGINE": "django.db.backends.sqlite3",
                "NAME": f"{folder}/bank.db",
                "ATOMIC_REQUESTS": True,
                "OPTIONS": {"timeout": 60},
            }
        },
        MIDDLEWARE=MIDDLEWARE,
        USERLOCK={"URL": url, "REGION": "KR", "WAIT": "60", "MAX_WAITERS": 1000},
        REST_FRAMEWORK={
            "DEFAULT_AUTHENTICATION_CLASSES": [
                "rest_framework.authentication.SessionAuthentication",
                "rest_framework.authentication.TokenAuthentication",
            ],
            "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
        },
    )
    return get_wsgi_application()
