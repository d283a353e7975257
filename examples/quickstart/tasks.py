import os

from celery import Celery

url = os.environ.get("KUBEMQ_URL", "kubemq://localhost:50000")
app = Celery("tasks", broker=url, backend=url)


@app.task
def add(x, y):
    return x + y


@app.task
def divide(x, y):
    return x / y
