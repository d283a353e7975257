"""Tasks and programs that use locks, and write to the ledger what they do."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from celery import shared_task
from celery.exceptions import Ignore, Reject

from kubemq_celery_backend import LockLost, UniqueTask, lock
from tests.support.tasks import record


def note(event, key=None, **extra):
    entry = {"event": event, "key": key, "pid": os.getpid(), "at": time.time(), **extra}
    with open(os.environ["TEST_LEDGER"], "a") as ledger:
        ledger.write(json.dumps(entry) + "\n")


def wait_for_file(path):
    while path and not os.path.exists(path):
        time.sleep(0.02)


def start(deployment, call, **config):
    """Run one of this module's functions in a process of its own, with the app as `app`."""
    source = f"from tests.support.worker_app import app\nfrom tests.locks.tasks import *\n{call}"
    name = f"program{len(deployment.processes)}"
    return deployment._python(name, "-c", source, **config)


def hold(app, gate=None, key="key"):
    try:
        with lock(app, key) as grant:
            note("in", grant.fence)
            wait_for_file(gate)
            note("out", grant.fence, held=grant.held)
    except LockLost:
        note("told", grant.fence)


def take_turns(app, folder):
    """Take the lock again and again. A holder that finds the file `linger` stays until `go`."""
    while True:
        try:
            with lock(app, "key") as grant:
                note("in", grant.fence, held=grant.held)
                try:
                    os.rename(f"{folder}/linger", f"{folder}/lingering")
                except FileNotFoundError:
                    time.sleep(0.002)
                else:
                    note("lingering", grant.fence)
                    wait_for_file(f"{folder}/go{grant.fence}")
                note("out", grant.fence)
        except LockLost:
            note("told", grant.fence)


def delay_together(app, count, gate, task_gate):
    def call(_):
        result = app.tasks["unique"].delay("same", gate=task_gate)
        note("delayed", result.id)
        note("got", result.get(120))

    note("ready")
    wait_for_file(gate)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(call, range(count)))


@shared_task(name="locked", bind=True)
def locked(self, seconds):
    with lock(self.app, "key") as grant:
        note("in", grant.fence)
        time.sleep(seconds)
        note("out", grant.fence)


def _work(self, key, gate=None, then="return"):
    record(self, "start", key, pid=os.getpid())
    wait_for_file(gate)
    again = self.request.retries or self.request.delivery_info.get("redelivered")
    if then == "retry" and not again:
        raise self.retry(args=[key], kwargs={"gate": f"{gate}.again"}, countdown=0)
    if then == "requeue" and not again:
        os.remove(gate)
        raise Reject("on purpose", requeue=True)
    if then == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if error := {"fail": KeyError(key), "ignore": Ignore(), "reject": Reject("no")}.get(then):
        raise error
    record(self, "end", key)
    return self.request.id


def _unique(name, **options):
    def run(self, key, gate=None, then="return"):
        return _work(self, key, gate, then)

    return shared_task(name=name, bind=True, **{"base": UniqueTask, **options})(run)


class OwnCall(UniqueTask):
    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)


unique = _unique("unique", unique_on=["key"])
unique_late = _unique("unique_late", unique_on=["key"], acks_late=True)
unique_brief = _unique("unique_brief", unique_for=1)
unique_own_call = _unique("unique_own_call", unique_on="key", base=OwnCall)


@shared_task(name="unique_any", base=UniqueTask)
def unique_any(a, b=2, *rest, **others):
    return a


@shared_task(name="listed")
def listed(results):
    return results


@shared_task(name="tick", bind=True)
def tick(self, key):
    record(self, "end", key)
