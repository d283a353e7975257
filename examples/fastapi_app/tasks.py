import hashlib
import os

from celery import Celery

url = os.environ.get("KUBEMQ_URL", "kubemq://localhost:50000")
app = Celery("tasks", broker=url, backend=url)
app.conf.task_default_queue = "digests"


@app.task
def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()
