"""The app of a benchmark's producer and workers. Each task's start goes in a ledger file."""

import json
import os
import struct
import time
from pathlib import Path

from celery import Celery, signals

config = json.loads(os.environ["BENCH_CONFIG"])
if config["broker_url"].startswith("kubemq"):
    import kubemq_celery  # noqa: F401

FOLDER = Path(os.environ["BENCH_FOLDER"])
#: When a task was sent, and when it started. The monotonic clock is the same in all processes.
ENTRY = struct.Struct("dd")
LEDGER = os.open(FOLDER / "ledger", os.O_RDWR | os.O_APPEND | os.O_CREAT)

app = Celery("bench")
app.conf.update(config)


def stamp(sent=0.0, padding=None):
    os.write(LEDGER, ENTRY.pack(sent, time.monotonic()))


empty = app.task(stamp, name="empty", ignore_result=True)
stored = app.task(stamp, name="stored")


@app.task(name="sleepy", ignore_result=True)
def sleepy(*arguments):
    stamp(*arguments)
    time.sleep(0.01)


@app.task(name="slow", ignore_result=True)
def slow(*arguments):
    stamp(*arguments)
    time.sleep(0.05)


@app.task(name="count")
def count(results):
    return len(results)


@signals.worker_ready.connect
def announce(**_):
    (FOLDER / f"{os.getpid()}.ready").touch()
