"""Values by key. They are written in this process's layout, and read from both.

A key is the name of the value's own channel in the per-task layout.
"""

import contextlib
import logging
import random
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import warn_once

from ._announcer import Announcer, announcer_for
from ._entries import Entry, Kind, UnreadableEntry, readable, succession
from ._notices import Notice, version_of
from ._packs import place_of
from ._settings import PER_TASK, SHARED, BackendSettings
from ._shards import Shards
from ._survey import Survey, Surveyor, Unsettled
from ._value_channel import ValueChannel

logger = logging.getLogger(__package__)

#: Channels at which the per-task layout warns. They take 3,000 files, and a common limit is 4,096.
_CROWDED = 1000
#: One write in this many counts them, by chance, because a process may not live long.
_COUNT_ONE_IN = 50
#: Seconds for which a channel that was seen is taken to exist. The server purges by the minute.
_STILL_THERE = 30.0


class Value(NamedTuple):
    """A value, or its absence if the body is empty."""

    version: str = ""
    body: bytes = b""


class Store:
    def __init__(self, client: Client, settings: BackendSettings) -> None:
        self.client, self.settings = client, settings
        self.surveyor = Surveyor(client)
        self.shards = Shards(client, settings, self.surveyor)
        self.shared = settings.result_layout == SHARED
        self._notice_channel = settings.notice_channel
        self._warned = False

    def write(self, key: str, entry: Entry, *, lasting: bool, urgent: bool) -> None:
        """Store an entry. It is `lasting` if no later one is likely to make up for its loss.

        Unless it is `urgent`, waiters may be told a moment later.
        """
        began, notice = time.monotonic(), Notice(key, entry.id, entry.body, checked=False)
        final = entry.kind is Kind.FINAL
        if self.shared:
            self.shards.append(key, entry)
            if final:
                self._announcer.tell_success(notice, began, urgent=urgent)
            else:
                self._announcer.tell(notice)
            self.shards.tidy(key)
        else:
            # With a survey, readers find a success before it reaches the head.
            early = final and self.surveyor.works()
            channel = self._own_channel(key, entry, lasting, told=early)
            channel.append(entry, repeatable=final)
            if early:
                self._announcer.tell_success(notice, began, urgent=urgent)
            channel.bring_to_head(entry)
            self.warn_if_crowded()

    def erase(self, key: str) -> None:
        """Leave a key without a value, and store nothing where it has none."""
        survey = self.surveyor.survey()
        if (head := self._head(key, survey)) and not self.delete(key) and not head.empty:
            ValueChannel(self.client, key).write(Entry(Kind.RESET))
        line = succession(self.shards.read([key], survey)[key]) if survey else []
        if line and not line[-1].empty:
            self.shards.append(key, Entry(Kind.RESET))
            self.shards.tidy(key)

    def delete(self, channel: str) -> bool:
        """Free a channel if the server can, and tell whether it did."""
        try:
            deleted = self.client.delete_channel(channel)
        except KubeMQError as error:
            logger.warning("%r stays until the server's retention is over: %s", channel, error)
            return False
        if deleted:
            self.surveyor.latest = None  # Or `recall` would make the channel again.
        return deleted

    def recall(self, key: str) -> Value | None:
        """Return a final value from a channel that is known to exist, which needs no survey."""
        survey = self.surveyor.latest
        if survey and survey.began > time.monotonic() - _STILL_THERE and survey.census[key].waiting:
            head = ValueChannel(self.client, key).glance()
            if head and self._stands(head):
                return Value(version_of(head), head.body)
        return None

    def read(self, keys: Iterable[str], survey: Survey | None) -> Iterator[tuple[str, Value]]:
        """Yield the value of each key, as of the survey or later.

        If some cannot be read, this raises only after it has yielded the others.
        """
        heads: dict[int, dict[str, Entry | None]] = {}
        failures: list[KubeMQError] = []
        for key in keys:
            with _postponing(failures):
                head = self._head(key, survey)
                if survey and not (head and self._stands(head)):
                    heads.setdefault(place_of(key).shard, {})[key] = head
                elif head and self._live(head):
                    yield key, Value(version_of(head), head.body)
                else:
                    yield key, Value()
        for same_shard in heads.values():
            assert survey
            with _postponing(failures):
                yield from self._merge(same_shard, survey, failures)
        if failures:
            raise failures[0]

    def warn_if_crowded(self) -> None:
        if self._warned or random.randrange(_COUNT_ONE_IN):
            return
        survey = self.surveyor.survey(since=time.monotonic() - 0.5)
        if survey and len(survey.census) >= _CROWDED:
            self._warned = True
            warn_once(
                f"KubeMQ holds over {_CROWDED} channels, and keeps three files open for each. At "
                f'its limit it stops accepting connections. With result_layout="{PER_TASK}", each '
                f'result takes a channel for a day: set result_layout="{SHARED}" in '
                "result_backend_transport_options."
            )

    def _merge(
        self, heads: dict[str, Entry | None], survey: Survey, failures: list[KubeMQError]
    ) -> Iterator[tuple[str, Value]]:
        current = {}
        for key, entries in self.shards.read(heads, survey).items():
            if head := heads[key]:
                place = sum(each.timestamp <= head.timestamp for each in entries)
                entries.insert(place, head)
            with _postponing(failures):
                line = succession(readable(key, entries))
                if line and self._live(line[-1]):
                    current[key] = line[-1]
                else:
                    yield key, Value()
        # In this order, each page is read once.
        for key, entry in sorted(current.items(), key=lambda item: item[1].page):
            with _postponing(failures):
                yield key, Value(version_of(entry), self.shards.whole(entry, survey).body)

    def _head(self, key: str, survey: Survey | None) -> Entry | None:
        channel = ValueChannel(self.client, key)
        return channel.inspect(survey.census[key]) if survey else channel.read()

    def _own_channel(self, key: str, entry: Entry, lasting: bool, *, told: bool) -> ValueChannel:
        def tell_waiters(current: Entry) -> None:
            # A waiter of version 0.1 needs this form, but has put a marker on the channel first.
            if not (told and current.id == entry.id and current.sequence == 1):
                self._announcer.tell(Notice(key, version_of(current), current.body, checked=True))

        def keep_copy(overtakes: bool) -> None:
            if (lasting or overtakes) and self.surveyor.works():
                self.shards.append(key, entry)
                self.shards.tidy(key)

        return ValueChannel(self.client, key, tell_waiters, keep_copy)

    @property
    def _announcer(self) -> Announcer:
        return announcer_for(self.client, self._notice_channel)

    def _live(self, entry: Entry) -> bool:
        return not (entry.empty or entry.expired(self.client.now()))

    def _stands(self, entry: Entry) -> bool:
        return entry.kind is Kind.FINAL and self._live(entry)


@contextlib.contextmanager
def _postponing(failures: list[KubeMQError]) -> Iterator[None]:
    """Collect an error that concerns one key or one shard."""
    try:
        yield
    except (UnreadableEntry, Unsettled) as error:
        failures.append(error)
