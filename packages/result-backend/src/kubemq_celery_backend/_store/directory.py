"""Which generation of channels each shard uses. It moves to the next if one has a dead reader.

Every process asks again after `LEASE` seconds, so soon after a move nobody writes to the old
channels. The directory's own channel can get a dead reader too, so it is kept on three.
"""

import json
import math
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from kubemq_celery_common.client import Client
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import is_pad

from .._format.packs import SHARDS
from .._settings import BackendSettings
from . import binders
from .channel import Channel, DeadReader

_DIRECTORY = Format("celery-directory", 1)
_MIRRORS = 3
#: Seconds for which a process relies on what it has read.
LEASE = 15.0
#: The server drops the directory's records like any message, so they are written again this many
#: times in each period of retention.
_RENEWALS = 24


class Standing(NamedTuple):
    """A later standing of a shard compares as greater."""

    generation: int = 0
    #: The entries of the generations before this one have all been brought along.
    salvaged: int = 0
    #: When the shard last moved, by the server's clock.
    moved: float = 0.0

    @property
    def complete(self) -> bool:
        return self.salvaged >= self.generation


class Directory:
    """Any thread may use it."""

    def __init__(self, client: Client, settings: BackendSettings) -> None:
        self._client, self._renewal = client, settings.server_retention / _RENEWALS
        self._names = [settings.store_channel("directory", each) for each in range(_MIRRORS)]
        self._lock = threading.Lock()  # guards the fields below, and is held during calls
        self._mirrors = [Channel(client, name, expiring=True) for name in self._names]
        self._standings = [Standing()] * SHARDS
        self._read_at = self._recorded_at = -math.inf

    def standing(self, shard: int, within: float | None = None) -> Standing:
        """Return a shard's standing as of at most `within` seconds ago, or else one lease."""
        since = time.monotonic() - (LEASE if within is None else within)
        if self._read_at < since:
            with self._lock:
                if self._read_at < since:
                    self._refresh()
        return self._standings[shard]

    def record(self, shard: int, standing: Standing) -> None:
        with self._lock:
            standings = self._standings.copy()
            standings[shard] = max(standings[shard], standing)
            self._write(standings)

    def _refresh(self) -> None:
        began = time.monotonic()
        records = [each for each in self._read() if _DIRECTORY.version_of(each)]
        now = self._client.now()
        # Once every record has gone from the server, new processes start again at generation 0.
        recent = now < self._recorded_at + self._renewal * _RENEWALS / 2
        known = [self._standings if recent else [Standing()] * SHARDS, *_standings_in(records)]
        self._standings = [max(each) for each in zip(*known, strict=True)]
        self._recorded_at = max([self._recorded_at, *(each.timestamp for each in records)])
        if any(map(any, self._standings)) and now > self._recorded_at + self._renewal:
            self._write(self._standings)
        self._read_at = began

    def _read(self) -> list[Message]:
        records: list[Message] = []
        while self._mirrors:
            mirror = self._mirrors[0]
            try:
                # Every process reads this channel, so each stops at the first pad. Pads expire so
                # soon that only a record of the last two seconds can be behind one.
                messages, whole = mirror.read(lambda some: any(map(is_pad, some)))
                records += messages
                if not whole:
                    # Each record repeats what the earlier ones said.
                    mirror.remove(messages[: len(messages) // 4 + 1])
                elif mirror.is_steady(messages[0]):
                    return records
            except DeadReader:
                del self._mirrors[0]
        # Every mirror has a dead reader, which offers its messages again every two seconds.
        count, wait = min(self._client.most_in_a_read(), 100), binders.SEARCH_WAIT
        return [each for name in self._names for each in self._client.peek(name, count, wait)]

    def _write(self, standings: list[Standing]) -> None:
        for name in self._names:
            self._client.send(Message(name, json.dumps(standings).encode(), {}, _DIRECTORY.label))
        self._standings, self._recorded_at = standings, self._client.now()


def _standings_in(records: Iterable[Message]) -> Iterable[list[Standing]]:
    for record in records:
        try:
            rows = json.loads(record.body)
            standings = [Standing(int(a), int(b), float(moved)) for a, b, moved in rows]
        except (OverflowError, RecursionError, TypeError, ValueError):
            continue
        if len(standings) == SHARDS:
            yield standings
