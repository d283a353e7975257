"""Waiting for any number of tasks, on the caller's thread."""

import contextlib
import queue
import time
from collections.abc import Callable, Iterator

from kubemq_celery_common import ConnectionFailed

from .._format.notices import Notice
from .._values import Values
from .freshness import note_news
from .watchlist import REST_RATIO, Finished, Watchlist

_SHORTEST_INTERVAL = 0.01


class Wait:
    """Yields the key and the final state of each task as it ends, until the list is overdue."""

    def __init__(
        self,
        values: Values,
        watchlist: Watchlist,
        interval: float,
        on_interval: Callable[[], object] | None,
    ) -> None:
        self._values, self._list, self._on_interval = values, watchlist, on_interval
        self._listener = values.listener
        self._interval = max(interval, _SHORTEST_INTERVAL)
        self._next_interval = time.monotonic() + self._interval
        # Not a SimpleQueue: on Python 3.10, its get() can block for ever if the timeout is short.
        self._notices: queue.Queue[Notice | None] = queue.Queue()

    def __iter__(self) -> Iterator[Finished]:
        for finished in self._wait():
            note_news()
            yield finished

    def _wait(self) -> Iterator[Finished]:
        watchlist = self._list
        watchlist.doubt(self._listener.join(self._notices.put, watchlist.pending))
        try:
            while watchlist.pending and not watchlist.overdue:
                yield from self._hear(min(watchlist.next_read, self._next_interval))
                if watchlist.pending and time.monotonic() >= watchlist.next_read:
                    yield from self._read()
                if watchlist.pending:
                    self._keep_interval()
        finally:
            self._listener.leave(self._notices.put)

    def _hear(self, until: float) -> Iterator[Finished]:
        """Wait for a notice, and take all that have come."""
        with contextlib.suppress(queue.Empty):
            first = self._notices.get(timeout=max(0.0, until - time.monotonic()))
            yield from self._list.hear(first)
        for _ in range(self._notices.qsize()):
            yield from self._list.hear(self._notices.get())

    def _read(self) -> Iterator[Finished]:
        try:
            self._listener.connect()
            keys, since = self._list.begin_read()
            for key, value in self._values.read(keys, since):
                if not self._notices.empty():
                    yield from self._hear(0.0)
                yield from self._list.see(key, value)
        except ConnectionFailed as error:
            self._list.fail_read(error)
        else:
            self._list.end_read()

    def _keep_interval(self) -> None:
        if (start := time.monotonic()) >= self._next_interval:
            if self._on_interval:
                self._on_interval()
            # For a chord, Celery's callback reads every unfinished member. Done back to back,
            # that would take the server away from the workers.
            end = time.monotonic()
            self._next_interval = end + max(self._interval, (end - start) * REST_RATIO)
