"""Small records that every process can see: bindings, priorities, delays and leases.

They are a log on one Events Store channel, which a process follows from the last checkpoint if it
needs to read any. The server forgets old entries, so each follower rewrites the lasting records
and those that it was asked to keep.

A process has one registry for each server, which all its threads share. The registry owns its
follower's thread, and joins it when it replaces the follower or the process exits.
"""

import atexit
import contextlib
import os
import threading
import time

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings

from .._model.channels import REGISTRY
from .._model.records import Kind, Record, Table
from .follower import Follower, Log

_registries: dict[Settings, "Registry"] = {}


def registry_of(client: Client) -> "Registry":
    return _registries.get(client.settings) or _registries.setdefault(
        client.settings, Registry(client)
    )


class Registry:
    _log: Log
    _follower: Follower | None
    _kept: list[Record]
    #: Guards the replacing of the follower.
    _lock: threading.Lock

    def __init__(self, client: Client) -> None:
        self._client = client
        self._offered: set[Record] = set()
        self._detach(Table())
        atexit.register(self._stop)

    def follower(self) -> Follower:
        """Follow the log, without waiting for the replay."""
        if (ended := self._follower) and not ended.error:
            return ended
        with self._lock:
            if replacing := self._follower is ended:
                self._log = Log(self._client, Table()) if ended else self._log
                self._follower = Follower(self._log, self._kept)
                self._follower.start()
            follower = self._follower
        if ended and replacing:
            ended.stop()
        assert follower
        return follower

    def find(self, kind: Kind, subject: str, *, wait: bool = True) -> list[Record]:
        return list(self._table(wait).find(kind, subject))

    def all(self, kind: Kind, *, wait: bool = True) -> dict[Record, float]:
        """Return every record of a kind, with the time it was last written.

        Without `wait`, there may be none while a long replay lasts.
        """
        return self._table(wait).all(kind)

    def catch_up(self) -> None:
        """Wait for whatever any process has written so far."""
        self.follower().wait().catch_up()

    def offer(self, record: Record) -> None:
        """Write a record unless it is known, without the cost of following the log."""
        if not (log := self._log).is_fresh(record):
            log.write(record)
            log.set(record, time.time())
            self._offered.add(record)

    def put(self, record: Record) -> None:
        """Write a record unless it is known, and return once it is stored."""
        follower = self.follower()
        if follower.ready and follower.log.is_fresh(record):
            return
        # The server confirms an event before it stores it, so read it back.
        with contextlib.ExitStack() as stack:
            if follower.ready or follower.error:
                log, subscription = follower.log, follower.wait()
            else:
                log = Log(self._client, Table())
                subscription = self._client.follow(REGISTRY, 0, lambda event: log.read(event.body))
                stack.callback(subscription.close)
                subscription.catch_up()
            log.write(record)
            subscription.catch_up()
        if not log.is_fresh(record):
            raise ConnectionFailed(f"KubeMQ did not store a record on {REGISTRY!r}")

    def keep(self, record: Record) -> None:
        """Offer a record, and stop it from lapsing until `release`."""
        self.follower()
        self.offer(record)
        self._kept.append(record)

    def release(self, record: Record) -> None:
        with contextlib.suppress(ValueError):
            self._kept.remove(record)

    def remove(self, *records: Record) -> None:
        for record in records:
            self.release(record)
            self._offered.discard(record)
            self._log.write(record, removed=True)
        if records and self.follower().ready:
            self.catch_up()

    def _table(self, wait: bool) -> Table:
        follower = self.follower()
        if not (wait or follower.ready or follower.error):
            return Table()
        follower.wait()
        return follower.log.table

    def _detach(self, before: Table) -> None:
        """Start afresh. A forked child keeps what its parent declared, and so need not.

        The rest may have been removed by the time that the child reads a checkpoint.
        """
        self._log = Log(self._client, Table())
        for record, written in before.all().items():
            if record in self._offered:
                self._log.set(record, written)
        self._follower, self._kept, self._lock = None, [], threading.Lock()

    def _stop(self) -> None:
        if self._follower:
            self._follower.stop()


def _after_fork() -> None:
    for registry in _registries.values():
        registry._detach(registry._log.table)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
