"""Shorter fixed waits for a test, and for the processes that it starts."""

import dataclasses
import json
import os

from kubemq_celery_common.timings import timings

#: Any shorter, and a process that is starved of CPU would often seem silent.
FACTOR = 0.4


def shorten(factor=FACTOR):
    timings.shorten(factor)
    # Otherwise a test's own producer would start to do maintenance if the machine is slow.
    timings.no_leader = 600.0


def as_environment():
    return {"TEST_TIMINGS": json.dumps(dataclasses.asdict(timings))}


def from_environment():
    vars(timings).update(json.loads(os.environ["TEST_TIMINGS"]))
