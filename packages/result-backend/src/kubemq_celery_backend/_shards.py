"""The shared layout: the entries of any number of keys, on a few channels.

A key belongs to one shard, and a write is one send to that shard's *inbox*. A peek shows only
1,024 messages, so now and then a writer copies the inbox into a *pack*, and then removes what it
copied. Packs go on the shard's *volumes*, chosen by the inbox's sequence numbers.

Every sequence number that the inbox has given out within the server's retention is in the inbox
or in a pack. A reader checks that, so it never mistakes a hidden entry for an absent one.
"""

import logging
import random
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from ._cache import Cache
from ._entries import Entry, by_id, too_new
from ._lock import Lock
from ._packs import SHARDS, ByKey, Pack, by_key, first_gap, place_of, runs, unpack
from ._pages import INLINE_BYTES, Pages
from ._settings import BackendSettings
from ._survey import OVERHEAD_BYTES, PEEK_LIMIT, Survey, Surveyor, Unsettled

logger = logging.getLogger(__package__)

#: An inbox is packed once it holds this many entries. One write in `_CHECK_ONE_IN` looks, by
#: chance, because a process may not live long enough to count.
_PACK_AT = 256
_CHECK_ONE_IN = 64
#: The sequence numbers of one volume. It must never change. That makes at most 256 packs, which
#: leaves a peek room for those that were stored twice.
_VOLUME_SPAN = 65_536
_PACKING_LEASE = 5.0
#: Seconds for which entries may be in a packer's hands alone. Its removal takes at most 1.
_LONGEST_GAP = 5.0
_CACHED_BYTES = 16 * 2**20


class Shards:
    def __init__(self, client: Client, settings: BackendSettings, surveyor: Surveyor) -> None:
        self._client, self._settings, self._surveyor = client, settings, surveyor
        self._inboxes = [settings.shared_channel("inbox", shard) for shard in range(SHARDS)]
        self._unpacked: Cache[ByKey] = Cache(_CACHED_BYTES)
        self._outlines: Cache[tuple[object, list[Pack]]] = Cache(_CACHED_BYTES)
        self.pages = Pages(client, settings, surveyor)

    def append(self, key: str, entry: Entry) -> None:
        """Store an entry, and return once the server has confirmed it. Call `tidy` soon after."""
        self._surveyor.require(since=0)  # Without surveys, nobody could read it.
        message = replace(entry, key=key).to_message(self._inbox_of(key))
        if len(message.body) > INLINE_BYTES:
            message.tags["page"], message.body = self.pages.put(message.body), b""
        self._client.send(message)

    def tidy(self, key: str) -> None:
        """Do a writer's share of the packing. If that fails, nothing is lost by it."""
        if random.randrange(_CHECK_ONE_IN) == 0:
            try:
                if self._surveyor.require().census[self._inbox_of(key)].waiting >= _PACK_AT:
                    self._pack(place_of(key).shard)
            except KubeMQError as error:
                logger.warning("Results are stored, but packing them has to wait: %s", error)

    def written(self, key: str, survey: Survey) -> int:
        """Return a number that rises with each entry that is appended for the key."""
        return survey.census[self._inbox_of(key)].last_sequence

    def read(self, keys: Collection[str], survey: Survey) -> ByKey:
        """Return the entries of each key, oldest first. The keys must be of one shard."""
        return self._surveyor.settle(survey, partial(self._read, keys))

    def whole(self, entry: Entry, survey: Survey) -> Entry:
        """Return the entry with its body, if that is on a page."""
        return replace(entry, body=self.pages.get(entry.page, survey)) if entry.page else entry

    def _read(self, keys: Collection[str], survey: Survey) -> ByKey:
        shard = place_of(next(iter(keys))).shard
        inbox = self._inboxes[shard]
        while survey.census[inbox].waiting > PEEK_LIMIT:
            if not self._pack(shard):
                raise Unsettled(f"{inbox!r} is too full to read, and has yet to be packed")
            survey = replace(self._surveyor.require(), patience=survey.patience)
        _, _, first, last, _ = survey.census[inbox]
        if not last:
            return {key: [] for key in keys}
        recent, spans = self._surveyor.view(inbox, survey, _parse_inbox)
        # A pack is on the volume of its first entry, which may have gone before the others.
        numbers = range(max(first - PEEK_LIMIT, 0) // _VOLUME_SPAN, last // _VOLUME_SPAN + 1)
        volumes = [self._volume(shard, number) for number in numbers]
        packs = [(volume, pack) for volume in volumes for pack in self._outline(volume, survey)]
        if gap := first_gap([*spans, *((each.first, each.last) for _, each in packs)], first, last):
            if newer := [volume for volume, pack in packs if pack.newer]:
                raise too_new(newer[0])
            self._doubt(shard, Pack(*gap), survey)
        found = {key: list(recent.get(key, ())) for key in keys}
        fingerprints = {key: place_of(key).fingerprint for key in keys}
        for volume, pack in packs:
            if likely := [key for key, mark in fingerprints.items() if mark in pack.fingerprints]:
                packed = self._open(volume, pack, survey)
                for key in likely:
                    found[key] += packed.get(key, ())
        return {
            key: _in_order(each for each in entries if each.sequence >= first)
            for key, entries in found.items()
        }

    def _outline(self, volume: str, survey: Survey) -> list[Pack]:
        """Return a volume's packs without their contents, which a pending task's poll can spare."""
        known = self._outlines.get(volume)
        if known and known[0] == survey.version_of(volume):
            return known[1]
        whole = self._surveyor.view(volume, survey, _parse_volume)
        packs = [each._replace(contents=b"") for each in whole.values()]
        weight = sum(len(each.fingerprints) + OVERHEAD_BYTES for each in packs)
        return self._outlines.put(volume, (survey.version_of(volume), packs), weight + 1)[1]

    def _open(self, volume: str, pack: Pack, survey: Survey) -> ByKey:
        if (known := self._unpacked.get(pack.id)) is not None:
            return known
        if pack.page:
            contents = self.pages.get(pack.page, survey)
        else:
            contents = (
                self._surveyor.view(volume, survey, _parse_volume).get(pack.id, pack).contents
            )
        try:
            entries = unpack(contents) if contents else []
        except ValueError as error:
            logger.error("Ignoring a pack on %r that cannot be read: %s", volume, error)
            entries = []
        weight = sum(len(each.body) + OVERHEAD_BYTES for each in entries)
        return self._unpacked.put(pack.id, by_key(entries), weight + 1)

    def _doubt(self, shard: int, gap: Pack, survey: Survey) -> None:
        """Entries are missing. They have just been packed, unless they stay missing."""
        what = f"Entries {gap.first} to {gap.last} of {self._inboxes[shard]!r} are missing"
        if survey.unsettled_for > _LONGEST_GAP:
            # An empty pack spares every later reader this wait, and hides nothing that turns up.
            logger.error("%s. The server has dropped them; check its STORE_MAX_ limits.", what)
            self._store(shard, gap)
        else:
            raise Unsettled(what)

    def _pack(self, shard: int) -> bool:
        """Pack the oldest entries of an inbox, and tell whether that removed any."""
        lock = Lock(self._client, self._settings.shared_channel("packing"), _PACKING_LEASE)
        if lock.is_held() or not lock.acquire():
            return False
        inbox = self._inboxes[shard]
        messages = self._surveyor.settle(
            self._surveyor.require(), partial(self._surveyor.peek, inbox)
        )
        removed = []
        if len(messages) >= _PACK_AT:
            self._copy(shard, messages)
            # Removal cannot name its messages, so make sure that nobody else has done it.
            if not lock.acquire():
                return False
            if [each.sequence for each in self._client.peek(inbox)] == [messages[0].sequence]:
                copied = {each.sequence for each in messages}
                removed = self._client.take(inbox, len(messages))
                # There are others only if this process stalled for a whole lease just now.
                self._copy(shard, [each for each in removed if each.sequence not in copied])
        lock.release()
        return bool(removed)

    def _copy(self, shard: int, messages: list[Message]) -> None:
        for run in runs(map(Entry.on_shard, messages)):
            pack = Pack.of(run)
            if len(pack.contents) > INLINE_BYTES:
                pack = pack._replace(contents=b"", page=self.pages.put(pack.contents))
            self._store(shard, pack)

    def _store(self, shard: int, pack: Pack) -> None:
        self._client.send(pack.to_message(self._volume(shard, pack.first // _VOLUME_SPAN)))

    def _inbox_of(self, key: str) -> str:
        return self._inboxes[place_of(key).shard]

    def _volume(self, shard: int, number: int) -> str:
        return self._settings.shared_channel("volume", shard, number)


def _parse_inbox(messages: list[Message]) -> tuple[ByKey, list[tuple[int, int]]]:
    entries = list(map(Entry.on_shard, messages))
    return by_key(entries), [(run[0].sequence, run[-1].sequence) for run in runs(entries)]


def _parse_volume(messages: list[Message]) -> dict[str, Pack]:
    return by_id(messages, Pack.from_message)


def _in_order(entries: Iterable[Entry]) -> list[Entry]:
    """An entry may be in two packs, or have been sent twice. Its first copy counts."""
    first: dict[str, Entry] = {}
    for entry in sorted(entries, key=lambda each: each.sequence):
        first.setdefault(entry.id, entry)
    return list(first.values())
