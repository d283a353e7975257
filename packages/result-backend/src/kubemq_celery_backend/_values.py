"""Values by key, which is what task states and saved groups are, on top of the log."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kubemq_celery_common import KubeMQError, Refused
from kubemq_celery_common.client import Client

from ._format.entries import Entry, Kind, current_value, in_order
from ._format.notices import Notice
from ._format.packs import place_of
from ._notices.announcer import announcer_for
from ._notices.listener import Listener, listener_for
from ._settings import AUTO, PER_TASK, BackendSettings
from ._store.copies import Copies
from ._store.log import Log, recovering

logger = logging.getLogger(__package__)


class Value(NamedTuple):
    """A value, or its absence if the body is empty."""

    version: str = ""
    body: bytes = b""
    #: The versions that were stored as final but do not hold, whose notices may be on their way.
    overruled: frozenset[str] = frozenset()


class Values:
    """One process's access to them. Any thread may use it."""

    def __init__(self, settings: BackendSettings) -> None:
        client = Client(settings)
        self.settings, self.log = settings, Log(client, settings)
        self.listener: Listener = listener_for(client, settings.notice_channel)
        self._announcer = announcer_for(client, settings.notice_channel)
        self._copies = Copies(client, settings)

    def write(self, entry: Entry, *, urgent: bool = True, doubtful: bool = True) -> None:
        """Store an entry and tell its waiters, a moment later unless it is `urgent`.

        It is `doubtful` if a final value may stand against it. Waiters then have to read.
        """
        body = b"" if doubtful else entry.body
        notice = Notice(entry.key, entry.id, entry.kind is Kind.FINAL, body)
        if doubtful and notice.final:
            # Another run's success could be stored after this one, and be announced before it.
            self._announcer.warn(notice)
        began = time.monotonic()
        self.log.append(entry)
        self.listener.note_own_write(entry.key, erased=entry.kind is Kind.ERASED)
        self._announcer.tell(notice, began, urgent=urgent)
        if self.log.tidy(entry.key):
            self._announcer.note_work()

    def copy(self, entry: Entry, *, outcome: bool) -> None:
        """Give a state that was written a channel of its own, if `result_layout` says so.

        It is an `outcome` if it is what became of a task that reached a worker.
        """
        layout = self.settings.result_layout
        try:
            if layout == PER_TASK or (layout == AUTO and outcome and self._copies.within_budget()):
                self.log.append(Entry(entry.key, Kind.COPIED))
                self._copies.write(entry)
        except KubeMQError as error:
            logger.warning("A state is stored, but not copied to %r: %s", entry.key, error)

    def erase(self, key: str, since: float = math.inf) -> None:
        """Leave a key without a value. It stores nothing if there was none, after `since`."""
        entries = self.log.entries(key, since)
        erased = [place for place, each in enumerate(entries) if each.kind is Kind.ERASED]
        if later := entries[erased[-1] + 1 :] if erased else entries:
            if any(each.kind is Kind.COPIED for each in later):
                self._copies.erase(key)
            self.write(Entry(key, Kind.ERASED))

    def read(self, keys: Iterable[str], since: float = math.inf) -> Iterator[tuple[str, Value]]:
        """Yield the value of each key, as of some time after `since`, or else after this call.

        If some cannot be read, this raises only after it has yielded the others.
        """
        since, failures = min(since, time.monotonic()), list[KubeMQError]()
        by_shard: dict[int, list[str]] = {}
        for key in keys:
            by_shard.setdefault(place_of(key).shard, []).append(key)
        for same_shard in by_shard.values():
            with _postponing(failures):
                yield from self._read_shard(same_shard, since, failures)
        if failures:
            raise failures[0]

    def _read_shard(
        self, keys: list[str], since: float, failures: list[KubeMQError]
    ) -> Iterator[tuple[str, Value]]:
        found, complete = self.log.read(keys, since)
        now, current = self.log.client.now(), []
        for key, entries in found.items():
            with _postponing(failures):
                entry = current_value(in_order(entries), now)
                if not (complete or (entry and entry.kind is Kind.FINAL)):
                    failures.append(recovering())
                elif entry:
                    current.append(entry)
                else:
                    finals = frozenset(each.id for each in entries if each.kind is Kind.FINAL)
                    yield key, Value(overruled=finals)
        # A peek at a binder shows its earlier bodies too, so in this order each binder is read
        # once.
        for entry in sorted(current, key=lambda each: each.slot or ("", 0), reverse=True):
            yield entry.key, Value(entry.id, self.log.body_of(entry))


@contextlib.contextmanager
def _postponing(failures: list[KubeMQError]) -> Iterator[None]:
    """Collect a refusal, which concerns one key or one shard."""
    try:
        yield
    except Refused as error:
        failures.append(error)
