"""Programs that several tests run in a new process."""

#: Takes a URL and a start for the queue's name, and prints 10. It imports nothing of ours.
ADDS_ON_A_WORKER = """
import sys, celery
from celery.contrib.testing.worker import start_worker

app = celery.Celery(broker=sys.argv[1], backend=sys.argv[1])
app.conf.task_default_queue = sys.argv[2] + "queue"

@app.task
def add(x, y):
    return x + y

with start_worker(app, perform_ping_check=False):
    print(add.delay(4, 6).get(timeout=30), file=sys.__stdout__)
"""
