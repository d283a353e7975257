"""The worker that a test is given. The test's thread only posts to it, and waits."""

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
#: The patience for a worker that has no task to be stuck in. A busy machine can take over 5 s.
_WHEN_SLOW = 30.0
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
        if not self._becomes_idle(timeout, may_give_up=False):
            raise AssertionError(f"the worker was busy after {timeout:g} s:\n{self._diary.text()}")

    def _catch_up(self) -> None:
        """Wait for it to be idle, unless it is stuck, as in a task that waits for the test."""
        began = monotonic()
        idle = self._becomes_idle(_LONGEST_CATCH_UP, may_give_up=True)
        if monotonic() - began >= _LONGEST_CATCH_UP:
            raise AssertionError(f"the worker's tasks have no end:\n{self._diary.text()}")
        if not (idle or self._stuck):
            self._diary.write("the worker is still busy, so time moves on without it")
        self._stuck = not idle

    def _serve(self, declare: list[Any] | None, **_: Any) -> None:
        """Start on the queue to which a task is about to be sent."""
        self._to_serve.extend(declare or ())
        self.consumer.call_soon(self._start_serving)

    def _becomes_idle(self, timeout: float, may_give_up: bool) -> bool:
        """Return False after `timeout`, or if it `may_give_up` once nothing happens for long."""
        answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        deadline, seen, patience = monotonic() + timeout, self._diary.length, self._patience()
        give_up = monotonic() + (_WHEN_STUCK if self._stuck else patience)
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
            if (latest := (self._diary.length, self._patience())) != (seen, patience):
                seen, patience = latest
                give_up = monotonic() + patience
            if monotonic() >= deadline or (may_give_up and monotonic() >= give_up):
                return False

    def _patience(self) -> float:
        return PATIENCE if self._has_tasks() or self._is_limited() else _WHEN_SLOW

    def _has_tasks(self) -> bool:
        return any(request.app is self.app for request in tuple(state.reserved_requests))

    def _is_limited(self) -> bool:
        return any(each and each.contents for each in tuple(self.consumer.task_buckets.values()))

    # On the worker's thread

    def _ask(self, answers: "queue.SimpleQueue[bool]") -> None:
        def answer() -> None:
            busy = busy_before or self._has_tasks() or self._diary.length != before
            answers.put(not (self._pacing.reschedule() or self._is_limited() or busy))

        before, busy_before = self._diary.length, self._has_tasks()
        self._pacing.reschedule()
        self._start_serving()
        sent = False
        try:
            sent = self._probes.send(answer)
        finally:
            if not sent:
                answers.put(False)

    def _start_serving(self) -> None:
        while self._to_serve and self.consumer.task_consumer:
            wanted, queues = self._to_serve.popleft(), self.app.amqp.queues
            if wanted.name not in self._served:
                self._served.add(wanted.name)
                queues.select_add(queues.get(wanted.name, wanted))
                self.consumer.add_task_queue(wanted.name)
