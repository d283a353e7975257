"""Reading the registry's log into a table, and renewing what the server would forget."""

import logging
import threading
import time

from kubemq_celery_common import ConnectionFailed, KubeMQError, Refused
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import as_connection_error
from kubemq_celery_common.events import Subscription, is_in_use, is_over_limit
from kubemq_celery_common.messages import Message
from kubemq_celery_common.threads import Background

from .._model.channels import REGISTRY
from .._model.records import Record, Table, entry
from .checkpoint import Checkpoint
from .seats import seats

logger = logging.getLogger(__name__)

#: How long a consumer waits for the replay. Past that, the log is long and has no checkpoint.
_PATIENCE = 1.0
#: Tables pass between processes, so none lets a record lapse sooner, whatever its own settings.
_SHORTEST_LAPSE = 86400.0
#: A process that had to replay this many entries, which takes about 0.1 s, writes a checkpoint.
_LONG_REPLAY = 500


class Log:
    """This process's view of the log. `_lock` lets one thread at a time change the table."""

    def __init__(self, client: Client, table: Table) -> None:
        self.client, self.table = client, table
        self.renew_after = min(client.settings.server_retention, _SHORTEST_LAPSE) / 4
        self._lock = threading.Lock()

    def is_fresh(self, record: Record) -> bool:
        return time.time() - self.table.find(*record[:2]).get(record, 0.0) < self.renew_after

    def write(self, record: Record, removed: bool = False) -> None:
        self.client.publish(Message(REGISTRY, entry(record, time.time(), removed)), store=True)

    def set(self, record: Record, written: float | None) -> None:
        with self._lock:
            self.table.set(record, written)

    def read(self, stored: bytes) -> None:
        with self._lock:
            understood = self.table.apply(stored)
        if not understood:
            logger.warning("Ignoring a foreign event on %s: %.200r", REGISTRY, stored)


class Follower:
    """A thread that replays the log into a table, and then renews the records that need it."""

    def __init__(self, log: Log, kept: list[Record]) -> None:
        self.log, self._kept = log, kept
        self._error: KubeMQError | None = None
        self._subscription: Subscription | None = None
        self._started = time.monotonic()
        self._replayed = threading.Event()
        self._checkpoint_due = self._started + log.renew_after
        self._log_is_new = False
        self._thread = Background("registry", self._run, self._fail)

    @property
    def error(self) -> KubeMQError | None:
        following = self._subscription if self._replayed.is_set() else None
        return self._error or (following.error if following else None)

    @property
    def ready(self) -> bool:
        """Whether the replay is over, having waited for it if it only began a moment ago."""
        return self._replayed.wait(self._started + _PATIENCE - time.monotonic()) and not self.error

    @property
    def client_id(self) -> str:
        return self.wait().client_id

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
        for stored in checkpoint.entries.splitlines():
            self.log.read(stored)
        spare_tries = iter(range(1, 4))  # At its limit, the server may know a higher seat.
        for seat in seats(self.log.client.settings, self._is_reserved):
            try:
                subscription = self._replay(checkpoint, seat)
            except Refused as error:
                if is_in_use(error) or (is_over_limit(error) and next(spare_tries, 0)):
                    continue
                raise
            if subscription.unbroken_from <= checkpoint.covers + 1 and not self._is_reserved(seat):
                return subscription
            subscription.close()
            self._checkpoint_due = 0.0  # The next process can then use that seat.
            if not checkpoint.covers:
                break  # The start of the log may have aged out, and then no seat would seem to do.
        return self._replay(checkpoint, "")

    def _is_reserved(self, seat: str) -> bool:
        """Whether a lease names it. Were it connected, that lease's owner would seem alive."""
        return any(each.fields[0] == seat for each in self.log.table.all("presence"))

    def _replay(self, checkpoint: Checkpoint, client_id: str) -> Subscription:
        def read(event: Message) -> None:
            if event.sequence > checkpoint.covers:
                self.log.read(event.body)

        self._subscription = subscription = self.log.client.follow(
            REGISTRY, checkpoint.covers + 1, read, lambda error: self._thread.wake(), client_id
        )
        if self._thread.stopping:
            subscription.close()
        subscription.catch_up()
        return subscription

    def _renew(self, subscription: Subscription) -> None:
        log, kept = self.log, set(self._kept)
        lapse = max(log.client.settings.server_retention, _SHORTEST_LAPSE)
        try:
            for record, written in (dict.fromkeys(kept, 0.0) | log.table.all()).items():
                if record.lasting or record in kept:
                    if not log.is_fresh(record):
                        log.write(record)
                elif record.kind not in ("lease", "presence") and time.time() - written > lapse:
                    log.set(record, None)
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
