"""Having a worker time ETAs and expiry by the timeline, and not by the user's clock."""

import contextlib
import heapq
from collections.abc import Iterator
from typing import Any

import pytest
from celery.worker import state
from celery.worker.request import Request

from .._real_time import monotonic
from .timeline import Timeline


class Pacing:
    """Made before the worker starts. Its methods belong to the worker's thread."""

    def __init__(self, timer: Any, timeline: Timeline) -> None:
        self._timer, self._timeline = timer, timeline
        self._call_at, timer.call_at = timer.call_at, self._call_on_time

    def reschedule(self) -> bool:
        """Bring the timer into line with the timeline. Return whether a task in it is due."""
        queue, due = self._timer.schedule._queue, False
        for index, each in enumerate(queue):
            if not each.entry.canceled and (wait := self._wait(each.entry.args)) is not None:
                queue[index] = each._replace(eta=monotonic() + wait)
                due |= wait <= 0
        heapq.heapify(queue)
        return due

    def _call_on_time(self, eta: Any, fun: Any, args: Any = (), *more: Any, **options: Any) -> Any:
        if (wait := self._wait(args)) is not None:
            eta = monotonic() + wait
        return self._call_at(eta, fun, args, *more, **options)

    def _wait(self, args: Any) -> float | None:
        """The seconds until a timer entry with these arguments is due, if it is a task's ETA."""
        if not (args and isinstance(request := args[0], Request)):
            return None
        return self._timeline.due(request.request_dict) - self._timeline.now()


@contextlib.contextmanager
def expiring_by(timeline: Timeline, app: Any) -> Iterator[None]:
    """Each task may name its own subclass of Request, so it is the base that is patched."""
    by_the_users_clock = Request.maybe_expire

    def maybe_expire(request: Any) -> Any:
        if request.app is not app:
            return by_the_users_clock(request)
        if expired := timeline.has_expired(request.request_dict):
            state.revoked.add(request.id)
        return expired

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Request, "maybe_expire", maybe_expire)
        yield
