"""The shop's Celery app, as it runs in production. It knows nothing of tests."""

import os

from celery import Celery

URL = os.environ.get("KUBEMQ_URL", "kubemq://localhost:50000")

app = Celery("shop", broker=URL, backend=URL)
app.conf.task_routes = {"shop.tasks.remind": {"queue": "mail"}}
app.autodiscover_tasks()
