"""The broker's time, which a test can move forward, and the timers that run on it."""

import heapq
import itertools
import threading
from collections.abc import Callable

from .._real_time import wall_ns

SECOND = 10**9


class Clock:
    """Counts nanoseconds since the epoch. Timers fire with `lock` held."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._offset = 0
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._thread: threading.Thread | None = None

    def now(self) -> int:
        return wall_ns() + self._offset

    def after(self, seconds: float) -> int:
        return self.now() + int(seconds * SECOND)

    def call_at(self, when: int, callback: Callable[[], None]) -> None:
        """A timer cannot be cancelled: its callback checks whether it still has work."""
        timer = (when, next(self._order), callback)
        heapq.heappush(self._timers, timer)
        if self._timers[0] is timer:
            self._changed.notify()

    def advance(self, seconds: float) -> None:
        """Move forward, stopping at each timer on the way so that it sees its own time."""
        with self.lock:
            target = self._offset + int(seconds * SECOND)
            while self._timers and self._timers[0][0] <= wall_ns() + target:
                when, _, callback = heapq.heappop(self._timers)
                self._offset = max(self._offset, when - wall_ns())
                callback()
            self._offset = target
            self._changed.notify()

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="fake-kubemq-clock", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with self.lock:
            thread, self._thread = self._thread, None
            self._changed.notify()
        if thread is not None:
            thread.join()

    def _run(self) -> None:
        with self.lock:
            while self._thread is not None:
                self.advance(0)
                wait = (self._timers[0][0] - self.now()) / SECOND if self._timers else None
                self._changed.wait(wait and min(wait, threading.TIMEOUT_MAX))
