"""Reading the registry's log into a table, and renewing what the server would forget."""

import logging
import threading
import time
from collections.abc import Callable, Collection

from kubemq_celery_common import ConnectionFailed, KubeMQError, Refused
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import as_connection_error
from kubemq_celery_common.events import Subscription, is_in_use, is_over_limit
from kubemq_celery_common.messages import Message
from kubemq_celery_common.threads import Background

from .._model.channels import REGISTRY
from .._model.records import ENTRIES, SHORTEST_LAPSE, Record, Table, entries
from .checkpoint import Checkpoint
from .subscribers import client_ids

logger = logging.getLogger(__name__)

#: A process that had to replay this many events, which takes about 0.1 s, writes a checkpoint.
_LONG_REPLAY = 500
#: This many entries are well within any server's limit for one event.
_IN_AN_EVENT = 500


class Log:
    """This process's view of the log. `_lock` lets one thread at a time change the table."""

    def __init__(self, client: Client) -> None:
        self.client, self.table = client, Table()
        self.renew_after = min(client.settings.server_retention, SHORTEST_LAPSE) / 4
        self._lock = threading.Lock()

    def is_fresh(self, record: Record) -> bool:
        return time.time() - self.table.find(*record[:2]).get(record, 0.0) < self.renew_after

    def write(self, records: Collection[Record], removed: bool = False) -> None:
        stamped = [(record, time.time()) for record in records]
        for start in range(0, len(stamped), _IN_AN_EVENT):
            body = entries(stamped[start : start + _IN_AN_EVENT], removed)
            self.client.publish(Message(REGISTRY, body, metadata=ENTRIES.label), store=True)

    def set(self, record: Record, written: float | None) -> None:
        """Add a record to the table, or with None remove it."""
        with self._lock:
            self.table.remove(record) if written is None else self.table.add(record, written)

    def read(self, stored: bytes) -> None:
        with self._lock:
            understood = [self.table.apply(line) for line in stored.splitlines()]
        if not all(understood):
            logger.warning("Ignoring a foreign event on %s: %.200r", REGISTRY, stored)


class Follower:
    """A thread that replays the log into a table, and then renews the records that need it.

    If the server leaves out an event, the follower fails, so that no table has a gap.
    """

    def __init__(self, log: Log, kept: list[Record], on_change: Callable[[], None]) -> None:
        self.log, self._kept, self._on_change = log, kept, on_change
        self._error: KubeMQError | None = None
        self._subscription: Subscription | None = None
        self._replayed = threading.Event()
        self._checkpoint_due = time.monotonic() + log.renew_after
        self._log_is_new = False
        self._thread = Background("registry", self._run, self._fail)

    @property
    def error(self) -> KubeMQError | None:
        following = self._subscription if self._replayed.is_set() else None
        return self._error or (following.error if following else None)

    @property
    def is_current(self) -> bool:
        return self._replayed.is_set() and not self.error

    def wait(self) -> Subscription:
        self._replayed.wait()
        if self.error or not self._subscription:
            raise self.error or ConnectionFailed("The process is exiting")
        return self._subscription

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._thread.interrupt()
        if self._subscription:
            self._subscription.close()
        self._thread.stop()

    def _run(self) -> None:
        log, checkpoint = self.log, Checkpoint.read(self.log.client)
        if (subscription := self._subscribe(checkpoint)).sequence <= checkpoint.covers:
            # The server lost the log, which has begun again.
            subscription.close()
            log.table, checkpoint, self._log_is_new = Table(), Checkpoint(), True
            subscription = self._subscribe(checkpoint)
        if not checkpoint.covers or subscription.sequence - checkpoint.covers >= _LONG_REPLAY:
            self._checkpoint_due = 0.0
        try:
            self._replayed.set()
            self._renew(subscription)
            while not (self._thread.stopping or self.error):
                self._thread.wait(min(log.renew_after / 2, 60))
                if not (self._thread.stopping or self.error):
                    self._renew(subscription)
        finally:
            subscription.close()

    def _subscribe(self, checkpoint: Checkpoint) -> Subscription:
        self.log.read(checkpoint.entries)
        spare_tries = iter(range(1, 4))  # At its limit, the server may know a higher ID.
        for client_id in client_ids(self.log.client.settings):
            try:
                subscription = self._replay(checkpoint, client_id, strict=True)
            except Refused as error:
                if is_in_use(error) or (is_over_limit(error) and next(spare_tries, 0)):
                    continue
                raise
            if subscription.began <= checkpoint.covers + 1:
                return subscription
            subscription.close()
            self._checkpoint_due = 0.0  # The next process can then use that ID.
            if not checkpoint.covers:
                break  # The start of the log may have aged out, and then no ID would seem to do.
        return self._replay(checkpoint, "", strict=False)

    def _replay(self, checkpoint: Checkpoint, client_id: str, strict: bool) -> Subscription:
        """If it is `strict`, a replay that begins too late leaves the table alone."""
        started = threading.Event()

        def read(event: Message) -> None:
            started.wait()
            too_late = strict and subscription.began > checkpoint.covers + 1
            if event.sequence > checkpoint.covers and not too_late:
                ENTRIES.version_of(event)
                self.log.read(event.body)
                self._on_change()

        self._subscription = subscription = self.log.client.follow(
            REGISTRY, checkpoint.covers + 1, read, lambda error: self._thread.wake(), client_id
        )
        started.set()
        if self._thread.stopping:
            subscription.close()
        subscription.catch_up()
        return subscription

    def _renew(self, subscription: Subscription) -> None:
        log, kept, stale = self.log, set(self._kept), []
        # Tables pass between processes, so none forgets a record while another may count on it.
        lapse = 2 * max(log.client.settings.server_retention, SHORTEST_LAPSE)
        for record, written in (dict.fromkeys(kept, 0.0) | log.table.all()).items():
            if record.lasting or record in kept:
                stale += [] if log.is_fresh(record) else [record]
            elif time.time() - written > lapse:
                log.set(record, None)
        try:
            log.write(stale)
            if time.monotonic() >= self._checkpoint_due:
                Checkpoint.write(
                    log.client, subscription.sequence, log.table, log_is_new=self._log_is_new
                )
                self._checkpoint_due, self._log_is_new = time.monotonic() + log.renew_after, False
        except KubeMQError as error:
            level = logging.DEBUG if isinstance(error, ConnectionFailed) else logging.WARNING
            logger.log(level, "Could not renew the records on %s: %s", REGISTRY, error)

    def _fail(self, error: Exception) -> None:
        self._error = error if isinstance(error, KubeMQError) else as_connection_error(error)
        if self._subscription:
            self._subscription.close()
        self._replayed.set()
