"""Small records that every process can see, such as bindings and claims.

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
from collections.abc import Callable
from typing import Any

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
    #: Each is called after a change, on the follower's thread, and must only wake another.
    watchers: list[Callable[[], None]]
    #: The forwards of the last bulletin, and until when they hold. It spares a producer the log.
    bulletin: tuple[dict[str, str], float]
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

    # Reading

    def follower(self) -> Follower:
        """Follow the log, without waiting for the replay."""
        if (ended := self._follower) and not ended.error:
            return ended
        with self._lock:
            if replacing := self._follower is ended:
                self._log = Log(self._client) if ended else self._log
                self._follower = Follower(self._log, self._kept, self._tell_watchers)
                self._follower.start()
            follower = self._follower
        if ended and replacing:
            ended.stop()
        assert follower
        return follower

    def find(self, kind: Kind, subject: str) -> list[Record]:
        return list(self._table().find(kind, subject))

    def one(self, kind: Kind, subject: str) -> Record | None:
        """Return a subject's record of a numbered kind."""
        return next(iter(self._table().find(kind, subject)), None)

    def all(self, kind: Kind) -> dict[Record, float]:
        """Return every record of a kind, with the time it was last written."""
        return self._table().all(kind)

    def locate(self, channel: str) -> str:
        """Return the channel that stands in for one. This never starts to follow the log.

        A process that does not know sends to the channel itself, which is always salvaged.
        """
        if self._follower and self._follower.is_current:
            forward = self._log.table.find("forward", channel)
            return next((str(each.fields[1]) for each in forward), channel)
        forwards, until = self.bulletin
        return forwards.get(channel, channel) if time.monotonic() < until else channel

    def catch_up(self) -> None:
        """Wait for whatever any process has written so far."""
        try:
            self.follower().wait().catch_up()
        except ConnectionFailed:
            if self._follower and not self._follower.error:
                raise
            self.follower().wait().catch_up()  # The last one may have ended unnoticed.

    # Writing

    def successor(self, kind: Kind, subject: str, *fields: Any, lasting: bool = False) -> Record:
        """Return the record that would replace a subject's record of a numbered kind."""
        current = self.one(kind, subject)
        return Record(kind, subject, (current.fields[0] + 1 if current else 1, *fields), lasting)

    def offer(self, *records: Record) -> None:
        """Write records that nobody contests, without the cost of following the log."""
        log = self._log
        log.write(new := [record for record in records if not log.is_fresh(record)])
        for record in new:
            log.set(record, time.time())
            if record.kind in ("queue", "binding", "priority"):
                self._offered.add(record)

    def has_offered(self, record: Record) -> bool:
        return record in self._offered

    def contest(self, *records: Record) -> list[Record]:
        """Write records, read the log up to them, and return those that hold."""
        self._table()
        if records:
            self._log.write(records)
            self.catch_up()
        return [record for record in records if self._log.is_fresh(record)]

    def put(self, *records: Record) -> None:
        """Write records unless they are known, and return once they are stored."""
        self._table()
        new = [record for record in records if not self._log.is_fresh(record)]
        if len(self.contest(*new)) < len(new):
            raise ConnectionFailed(f"KubeMQ did not store a record on {REGISTRY!r}")

    def keep(self, *records: Record) -> None:
        """Offer records, and stop them from lapsing until `release`."""
        self.follower()
        self.offer(*records)
        self._kept.extend(records)

    def release(self, *records: Record) -> None:
        for record in records:
            with contextlib.suppress(ValueError):
                self._kept.remove(record)

    def remove(self, *records: Record) -> None:
        self.release(*records)
        self._offered.difference_update(records)
        if records:
            self._log.write(records, removed=True)
            self.catch_up()

    def _table(self) -> Table:
        if not ((follower := self._follower) and follower.is_current):
            (follower := self.follower()).wait()
        return follower.log.table

    def _tell_watchers(self) -> None:
        for watcher in self.watchers.copy():
            watcher()

    def _detach(self, before: Table) -> None:
        """Start afresh. A forked child keeps what its parent declared, and so need not.

        The rest may have been removed by the time that the child reads a checkpoint.
        """
        self._log = Log(self._client)
        for record, written in before.all().items():
            if record in self._offered:
                self._log.set(record, written)
        self._follower, self._kept, self._lock = None, [], threading.Lock()
        self.watchers, self.bulletin = [], ({}, 0.0)

    def _stop(self) -> None:
        if self._follower:
            self._follower.stop()


def _after_fork() -> None:
    for registry in _registries.values():
        registry._detach(registry._log.table)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
