"""The app that a test's worker processes load."""

import ctypes
import os
import pickle
from pathlib import Path

from celery import Celery, signals
from celery.worker.control import control_command

import kubemq_celery  # noqa: F401

if "TEST_TIMINGS" in os.environ:
    from . import pace

    pace.from_environment()

app = Celery("tests", include=["tests.support.tasks"])
app.conf.update(pickle.loads(Path(os.environ["TEST_CONFIG"]).read_bytes()))


@signals.worker_ready.connect
def announce(**_):
    Path(os.environ["TEST_READY"]).touch()


@control_command(args=[("seconds", float)])
def block(state, seconds):
    """Stop all of the worker's Python threads, as a C extension can. gRPC's own go on."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
