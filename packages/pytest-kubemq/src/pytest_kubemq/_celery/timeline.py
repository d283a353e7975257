"""The time by which a test's tasks wait: the broker's clock, which `advance` moves.

Celery writes ETAs and expiry by the user's clock, which stays behind, or is frozen, or travels. So
each is taken as a span from the moment of publishing, and that span is counted on this clock.
"""

import contextlib
import heapq
import importlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timezone
from typing import Any

import pytest
from celery import signals
from celery.utils.time import maybe_iso8601

from .._broker import Broker
from .._fake.server import FakeKubeMQ
from .._real_time import monotonic, wall_ns
from .diary import Diary
from .hooks import connected
from .scheduling import run_scheduler

#: How long `advance` waits for a worker that is getting nowhere, before it goes on without it.
PATIENCE = 5.0
_RECHECK_SECONDS = 0.002
#: However slow each is, a task gets this many turns to come down the ladder's rungs.
_TURNS = 16


class Timeline:
    """Any thread may use it."""

    def __init__(self, broker: Broker | None = None) -> None:
        self.fake = broker if isinstance(broker, FakeKubeMQ) else None
        self.diary = Diary()
        #: The apps that are on the broker.
        self.apps: list[Any] = []
        #: Each returns once a worker has done all that is due.
        self.workers: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        #: By task ID, field and the time as Celery wrote it.
        self._times: dict[tuple[str, str, str], float] = {}
        #: A heap of the ETAs that `advance` has yet to stop at.
        self._stops: list[float] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator["Timeline"]:
        with (
            pytest.MonkeyPatch.context() as patch,
            connected(signals.before_task_publish, self._on_publish),
            self.diary.listening(),
        ):
            if self.fake:
                client = importlib.import_module("kubemq_celery_common.client")
                patch.setitem(client.clocks, self.fake.address, self.now)
            yield self

    def now(self) -> float:
        return (self.fake._clock.now() if self.fake else wall_ns()) / 1e9

    def report(self) -> str:
        return self.diary.text()

    def due(self, task: Mapping[str, Any]) -> float:
        """When a task may run, or 0 if it has no ETA."""
        return self._time(task, "eta") if task.get("eta") else 0.0

    def translate(self, task_id: str, eta: float) -> float | None:
        """When a task with this ETA is due, if this process sent it."""
        return self._times.get((task_id, "eta", f"{eta:.3f}"))

    def has_expired(self, task: Mapping[str, Any]) -> bool:
        return bool(task.get("expires")) and self._time(task, "expires") < self.now()

    def advance(self, seconds: float) -> None:
        """Move on, and stop at each ETA, so that what a task sends is timed from its own turn."""
        assert self.fake
        soonest, began, left = self._catch_up(), self.now(), seconds
        self.diary.write(f"advance({seconds:g})")
        while left > 0:
            # The microsecond makes up for rounding.
            step = min(left, max(soonest - self.now(), 0) + 1e-6)
            self.fake._skip(step, began)
            left -= step
            soonest = self._catch_up()

    def _catch_up(self) -> float:
        """Release and run what is due, and return when more is."""
        assert self.fake
        now, deadline = self.now(), monotonic() + PATIENCE
        self._release(now)
        for turn in itertools.count(1):
            for catch_up in self.workers:
                catch_up()
            # One may have been on its way between two channels.
            again, soonest = self._release(now)
            if not again or (turn >= _TURNS and monotonic() >= deadline):
                break
            time.sleep(_RECHECK_SECONDS)
        # Only the broker knows of other processes' tasks, and it cannot see into the worker.
        with self._lock:
            while self._stops and self._stops[0] <= now:
                heapq.heappop(self._stops)
            return min([soonest, *self._stops[:1]])

    def _release(self, now: float) -> tuple[bool, float]:
        """Have each task that is due put on its queue. Return if any was, and when more are."""
        assert self.fake
        due = self.fake._end_due_delays(now)
        for namespace in sorted(due.namespaces):
            run_scheduler(self.apps, namespace)
        return due.released or bool(due.namespaces), due.soonest

    def _time(self, task: Mapping[str, Any], field: str) -> float:
        return self._times.get(_key(task, field)) or _timestamp(task[field])

    def _on_publish(self, headers: dict[str, Any], body: Any, **_: Any) -> None:
        task = headers if "task" in headers else body
        ahead = -datetime.now(timezone.utc).timestamp() + self.now()
        with self._lock:
            if task.get("eta"):
                # The transport's tag has milliseconds, and must not round up.
                due = math.floor((_timestamp(task["eta"]) + ahead) * 1000) / 1000
                self._times[_key(task, "eta")] = due
                heapq.heappush(self._stops, due)
            if task.get("expires"):  # A retry repeats the first try's.
                self._times.setdefault(_key(task, "expires"), _timestamp(task["expires"]) + ahead)


def _key(task: Mapping[str, Any], field: str) -> tuple[str, str, str]:
    return str(task.get("id")), field, f"{_timestamp(task[field]):.3f}"


def _timestamp(text: str) -> float:
    moment: datetime = maybe_iso8601(text)
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


@contextlib.contextmanager
def timeline_of(broker: Broker) -> Iterator[Timeline]:
    """The broker's timeline, which all its apps share."""
    if isinstance(broker._timeline, Timeline):
        yield broker._timeline
        return
    try:
        with Timeline(broker).listening() as timeline:
            broker._timeline = timeline
            yield timeline
    finally:
        broker._timeline = None
