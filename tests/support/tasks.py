"""Tasks that write each start and end to a ledger file, so tests need no result backend."""

import itertools
import json
import os
import signal
import time

from celery import shared_task
from celery.exceptions import Reject
from celery.worker.request import Request


def record(task, event, key, **extra):
    entry = {"event": event, "key": key, "worker": task.request.hostname, "at": time.time()}
    with open(os.environ["TEST_LEDGER"], "a") as ledger:
        ledger.write(json.dumps({**entry, **extra}) + "\n")


@shared_task(name="add")
def add(x, y):
    return x + y


@shared_task(name="work", bind=True)
def work(self, key, seconds=0, gate=None):
    """Work for a while, or until the file `gate` exists."""
    info = self.request.delivery_info
    record(self, "start", key, redelivered=bool(info.get("redelivered")), priority=info["priority"])
    time.sleep(seconds)
    while gate and not os.path.exists(gate):
        time.sleep(0.02)
    record(self, "end", key)
    return key


@shared_task(name="reject", bind=True, acks_late=True)
def reject(self, key, requeue, once=False):
    redelivered = bool(self.request.delivery_info.get("redelivered"))
    record(self, "start", key, redelivered=redelivered)
    if not (once and redelivered):
        raise Reject("on purpose", requeue=requeue)
    record(self, "end", key)


@shared_task(name="retry", bind=True)
def retry(self, key, countdown):
    record(self, "start", key)
    if not self.request.retries:
        raise self.retry(countdown=countdown)
    record(self, "end", key)


@shared_task(name="kill_worker", bind=True, acks_late=True)
def kill_worker(self, key):
    record(self, "start", key)
    time.sleep(0.3)  # A crash within moments of an ack is blamed on the task that was acked.
    os.killpg(0, signal.SIGKILL)


@shared_task(name="spawn", bind=True)
def spawn(self, key):
    work.delay(key)
    return os.getpid()


@shared_task(name="report_progress", bind=True)
def report_progress(self):
    for step in itertools.count():
        self.update_state(state="PROGRESS", meta={"step": step})


class FussyRequest(Request):
    made = itertools.count()

    def __init__(self, *args, **kwargs):
        if not next(self.made):
            raise RuntimeError("only the first time")
        super().__init__(*args, **kwargs)


@shared_task(name="fussy", bind=True, acks_late=True, Request=FussyRequest)
def fussy(self, key):
    record(self, "end", key)


@shared_task(name="spin", bind=True)
def spin(self, key, seconds):
    """Keep the interpreter to itself, which on gevent stops everything else."""
    record(self, "start", key)
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass
    record(self, "end", key)


@shared_task(name="flaky", bind=True, autoretry_for=[OSError], max_retries=2, default_retry_delay=0)
def flaky(self, path):
    """Fail for as long as a file is missing."""
    record(self, "start", self.request.retries)
    with open(path) as file:
        record(self, "end", path)
        return int(file.read())
