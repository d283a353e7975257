"""Hearing notices.

A process has one subscription, however many threads wait for however many tasks. Its thread
only hands notices on. Notices may be lost: waiters must also read for themselves.
"""

import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import TypeVar

from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.events import Subscription
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings

from .._format.notices import Notice, notices_in

T = TypeVar("T")

#: Seconds that a subscription is kept for the next waiter.
_LINGER = 10.0
#: How many of the tasks that it sent or polled last a process keeps track of.
_MOST_TRACKED = 2000

#: Takes a notice without blocking. None means that some may have been missed.
Hearer = Callable[[Notice | None], None]


class Listener:
    def __init__(self, client: Client, channel: str) -> None:
        self._client, self._channel = client, channel
        self._lock = threading.Lock()  # guards the fields below
        self._hearers: dict[Hearer, Collection[str]] = {}
        self._subscription: Future[Subscription] | None = None
        #: The latest notice, if any, of each task that was sent during this subscription.
        self._expected: dict[str, Notice | None] = {}
        #: For each key that is being polled, since when it has had no notice.
        self._quiet: dict[str, float] = {}
        self._last_wanted = 0.0

    @property
    def active(self) -> bool:
        attempt = self._subscription
        return bool(attempt and attempt.done() and not _failed(attempt))

    def connect(self) -> None:
        """Return once every new notice is heard."""
        with self._lock:
            attempt = self._subscription
            if mine := attempt is None or _failed(attempt):
                attempt = self._subscription = Future()
                self._expected.clear()
                self._quiet.clear()
        assert attempt
        if mine:
            try:
                attempt.set_result(self._client.subscribe(self._channel, self._hear, self._fail))
            except BaseException as error:
                # It may be meant for this thread alone, as a KeyboardInterrupt is.
                attempt.set_exception(ConnectionFailed(f"Could not subscribe: {error!r}"))
                raise
        attempt.result()

    def expect(self, key: str, *, is_new: bool) -> None:
        """Note a task that is about to be sent. If its ID is new, waiting for it needs no read."""
        with self._lock:
            self._expected.pop(key, None)
            if is_new and self.active:
                _track(self._expected, key, None)

    def quiet_since(self, key: str) -> float:
        """Return a time since which no notice has come for a key, by the monotonic clock."""
        self.connect()
        with self._lock:
            now = self._last_wanted = time.monotonic()
            _track(self._quiet, key, self._quiet.get(key, now))
            return self._quiet[key]

    def note_own_write(self, key: str, *, erased: bool) -> None:
        """This process must see what it has written, even before the notice comes back."""
        with self._lock:
            self._quiet.pop(key, None)
            if erased:
                self._expected.pop(key, None)

    def join(self, hearer: Hearer, keys: Collection[str]) -> list[str]:
        """Pass on notices from now on, and return the keys that may have had earlier ones."""
        with self._lock:
            self._hearers[hearer] = keys
            expected = self._expected if self.active else {}
            unknown = [key for key in keys if key not in expected]
            for key in keys:
                if notice := expected.pop(key, None):
                    hearer(notice)
        return unknown

    def leave(self, hearer: Hearer) -> None:
        with self._lock:
            self._hearers.pop(hearer, None)
            self._last_wanted = time.monotonic()

    def _hear(self, event: Message) -> None:
        notices = notices_in(event)
        with self._lock:
            for notice in notices:
                self._quiet.pop(notice.key, None)
                if notice.key in self._expected:
                    # Only the store can tell what holds after a final state has been followed.
                    earlier = self._expected[notice.key]
                    is_moot = earlier and earlier.final
                    unsure = notice._replace(final=True, body=b"")
                    self._expected[notice.key] = unsure if is_moot else notice
                for hearer, keys in self._hearers.items():
                    if notice.key in keys:
                        hearer(notice)
            unwanted = None
            if not self._hearers and self.active and time.monotonic() > self._last_wanted + _LINGER:
                unwanted, self._subscription = self._subscription, None
        if unwanted:
            unwanted.result().close()

    def _fail(self, error: KubeMQError) -> None:
        with self._lock:
            for hearer in self._hearers:
                hearer(None)


def _track(tracked: dict[str, T], key: str, value: T) -> None:
    tracked[key] = value
    if len(tracked) > _MOST_TRACKED:
        del tracked[next(iter(tracked))]


def _failed(attempt: Future[Subscription]) -> bool:
    return attempt.done() and bool(attempt.exception() or attempt.result().error)


_listeners: dict[tuple[int, Settings, str], Listener] = {}


def listener_for(client: Client, channel: str) -> Listener:
    key = (os.getpid(), client.settings, channel)
    return _listeners.get(key) or _listeners.setdefault(key, Listener(client, channel))
