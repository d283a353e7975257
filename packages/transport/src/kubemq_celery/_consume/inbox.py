"""A queue in this process's memory, for events and for the messages of a private queue."""

import contextlib
import math
import time
import weakref
from collections import deque

from kubemq_celery_common.errors import warn_once

from .._model import envelope as env
from .._model.routing import QueueSpec
from .doorbell import Doorbell

#: Bounds the memory of a queue that is declared and never read. The oldest messages go.
_CAPACITY = 100_000


class Inbox:
    """Any thread may put to it, or take from it."""

    def __init__(self, queue: QueueSpec) -> None:
        self._queue = queue
        #: The highest priority first. Each message comes with the time at which it expires.
        self._levels = [deque[tuple[env.Envelope, float]](maxlen=_CAPACITY) for _ in queue.levels]
        #: Those of the connections that read it.
        self.doorbells: weakref.WeakSet[Doorbell] = weakref.WeakSet()

    def __len__(self) -> int:
        return sum(map(len, self._levels))

    def put(self, envelope: env.Envelope, lifetime: float = math.inf) -> None:
        level = self._levels[-1]
        with contextlib.suppress(ArithmeticError, ValueError):  # Its priority is no number.
            level = self._levels[-1 - self._queue.level_of(env.priority(envelope))]
        if len(level) == _CAPACITY:
            warn_once(
                f"Queue {self._queue.name!r} is not being read, and drops its oldest messages."
            )
        level.append((envelope, time.monotonic() + lifetime))
        self.ring()

    def take(self) -> env.Envelope | None:
        for level in self._levels:
            with contextlib.suppress(IndexError):  # Another thread has taken the last.
                while level:
                    envelope, expires = level.popleft()
                    if time.monotonic() <= expires:
                        return envelope
        return None

    def ring(self) -> None:
        for doorbell in list(self.doorbells):
            doorbell.ring()
