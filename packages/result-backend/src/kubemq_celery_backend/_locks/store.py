"""Which log an app's locks are in, and how they read and write it."""

import functools
import hashlib
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from kubemq_celery_common import (
    AuthenticationFailed,
    ConfigurationError,
    ConnectionFailed,
    KubeMQError,
)
from kubemq_celery_common.client import Client
from kubemq_celery_common.timings import timings

from .._backend import KubeMQResultBackend
from .._format.entries import Entry, in_order
from .._format.notices import Notice, events_of
from .._format.tickets import LONGEST_LEASE
from .._notices.listener import listener_for
from .._settings import BackendSettings, kubemq_broker
from .._store.log import Log, recovering

logger = logging.getLogger(__package__)

#: How many seconds back a reader looks, one try after another, so that a busy key stays cheap.
_REACHES = (3 * LONGEST_LEASE, 900.0, math.inf)


class Store:
    """Any thread may use it."""

    def __init__(self, settings: BackendSettings) -> None:
        self.settings, self.log = settings, Log(Client(settings), settings)
        # Those who wait for a lock need not hear of every result.
        self._channel = settings.store_channel("lock-notices")
        #: By key, lets one thread of the process at a time stand in line to send a unique task.
        self.gates = weakref.WeakValueDictionary[str, threading.Semaphore]()
        self.listener = listener_for(self.log.client, self._channel)

    def key(self, role: str, text: str) -> str:
        digest = hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]
        return self.settings.group_key(digest, role)

    def now(self) -> float:
        return self.log.client.now()

    def read(self, key: str, after: float, since: float = math.inf) -> list[Entry]:
        """Return a key's entries in order: all that are stamped `after`, and maybe older ones."""
        found, complete = self.log.read([key], since, after)
        if not complete:
            raise recovering()
        return in_order(found[key])

    def read_back(self, key: str) -> Iterator[tuple[list[Entry], float]]:
        """Yield more and more of a key's entries, each time with the stamp that they go back to."""
        now, began = self.now(), time.monotonic()
        for reach in _REACHES:
            yield self.read(key, now - reach, began), now - reach

    def write(self, entry: Entry) -> None:
        self.log.append(entry)
        self.log.tidy(entry.key)

    def tell(self, notice: Notice) -> None:
        for event in events_of(self._channel, [notice]):
            self.log.client.publish(event)

    def insist(self, entry: Entry, otherwise: str) -> None:
        """Write what follows work that is done, so that a failure can only be logged."""
        deadline = time.monotonic() + timings.lock
        while True:
            try:
                return self.write(entry)
            except KubeMQError as error:
                if not may_pass(error) or time.monotonic() > deadline:
                    return logger.error("%s: %s", otherwise, error)
                time.sleep(timings.lock / 50)


def may_pass(error: Exception) -> bool:
    return isinstance(error, ConnectionFailed) and not isinstance(error, AuthenticationFailed)


def store_of(app: Any) -> Store:
    """Return the store on the backend's server if that is KubeMQ, or else on the broker's."""
    if isinstance(app.backend, KubeMQResultBackend):
        return _store(app.backend._settings, os.getpid())
    if not kubemq_broker(app.conf):
        raise ConfigurationError(
            "Locks, unique tasks and the kubemq scheduler need a kubemq:// URL as the app's "
            "result backend or as its broker"
        )
    with app.connection_for_write() as connection:
        shared = connection.transport._settings.for_connection()
    return _store(BackendSettings(**vars(shared)), os.getpid())


@functools.lru_cache(maxsize=16)
def _store(settings: BackendSettings, pid: int) -> Store:
    """A forked child gets its own, as the parent's may have been in the middle of a call."""
    return Store(settings)
