"""The worker that a test is given. The test's thread only posts to it, and waits."""

import math
import queue
import time
from collections import deque
from typing import Any

from celery.contrib.testing.worker import TestWorkController
from celery.worker import state

from .._real_time import monotonic
from .._settings import checked, seconds
from .pacing import Pacing
from .probe import Probes
from .timeline import PATIENCE, Timeline

_RECHECK_SECONDS = 0.01
#: The patience for a worker that has not moved since it last ran out.
_WHEN_STUCK = 0.25
_LONGEST_CATCH_UP = 120.0


class Worker(TestWorkController):  # type: ignore[misc]
    """Celery's test worker, on a timeline."""

    def __init__(self, timeline: Timeline, **options: Any) -> None:
        super().__init__(**options)
        self._diary = timeline.diary
        self._pacing = Pacing(self.timer, timeline)
        self._probes = Probes(self.consumer)
        self._to_serve: deque[Any] = deque()
        #: Once served, a queue is left alone, so that a test can cancel its consumer.
        self._served = set(self.app.amqp.queues.consume_from)
        self._stuck = False

    def wait_until_idle(self, timeout: float = 10.0) -> None:
        """Return once every task on the worker's queues has run, and all that those sent.

        A task that is not yet due is not waited for.
        """
        __tracebackhide__ = True
        timeout = checked("timeout", timeout, seconds)
        if not self._becomes_idle(timeout, math.inf):
            raise AssertionError(f"the worker was busy after {timeout:g} s:\n{self._diary.text()}")

    def _catch_up(self) -> None:
        """Wait for it to be idle, unless it is stuck, as in a task that waits for the test."""
        began = monotonic()
        idle = self._becomes_idle(_LONGEST_CATCH_UP, _WHEN_STUCK if self._stuck else PATIENCE)
        if monotonic() - began >= _LONGEST_CATCH_UP:
            raise AssertionError(f"the worker's tasks have no end:\n{self._diary.text()}")
        if not (idle or self._stuck):
            self._diary.write("the worker is still busy, so time moves on without it")
        self._stuck = not idle

    def _serve(self, declare: list[Any] | None, **_: Any) -> None:
        """Start on the queue to which a task is about to be sent."""
        self._to_serve.extend(declare or ())
        self.consumer.call_soon(self._start_serving)

    def _becomes_idle(self, timeout: float, patience: float) -> bool:
        """Give up after `timeout`, or once nothing has happened for `patience`."""
        answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        deadline, give_up, seen = monotonic() + timeout, monotonic() + patience, self._diary.length
        self.consumer.call_soon(self._ask, answers)
        while True:
            try:
                if answers.get(timeout=_RECHECK_SECONDS):
                    return True
                if self._diary.length == seen:  # A task is on its way, or is rate-limited.
                    time.sleep(_RECHECK_SECONDS)
                self.consumer.call_soon(self._ask, answers)
            except queue.Empty:
                pass
            if self._diary.length != seen:
                give_up, seen = monotonic() + max(patience, PATIENCE), self._diary.length
            if monotonic() >= min(deadline, give_up):
                return False

    # On the worker's thread

    def _ask(self, answers: "queue.SimpleQueue[bool]") -> None:
        def answer() -> None:
            limited = any(each and each.contents for each in self.consumer.task_buckets.values())
            busy = busy_before or self._has_tasks() or self._diary.length != before
            answers.put(not (self._pacing.reschedule() or limited or busy))

        before, busy_before = self._diary.length, self._has_tasks()
        self._pacing.reschedule()
        self._start_serving()
        sent = False
        try:
            sent = self._probes.send(answer)
        finally:
            if not sent:
                answers.put(False)

    def _has_tasks(self) -> bool:
        """Whether its pool has tasks, which only a pool other than solo runs beside this thread."""
        return any(request.app is self.app for request in tuple(state.reserved_requests))

    def _start_serving(self) -> None:
        while self._to_serve and self.consumer.task_consumer:
            wanted, queues = self._to_serve.popleft(), self.app.amqp.queues
            if wanted.name not in self._served:
                self._served.add(wanted.name)
                queues.select_add(queues.get(wanted.name, wanted))
                self.consumer.add_task_queue(wanted.name)
