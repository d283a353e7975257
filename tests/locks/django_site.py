"""Sets Django up with django-celery-beat, in a process that imports this."""

import os

import django
from django.conf import settings

database = os.path.join(os.path.dirname(os.environ["TEST_LEDGER"]), "db.sqlite3")
settings.configure(
    INSTALLED_APPS=["django_celery_beat"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}},
    TIME_ZONE="UTC",
    USE_TZ=True,
)
django.setup()
