"""A pack is many entries, compressed into one body. A shard's index has a listing for each."""

import hashlib
import logging
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import is_pad, pad

from .entries import VALUE_KINDS, Entry, Kind, Slot, new_id
from .rows import join_rows, split_rows

logger = logging.getLogger(__package__)

INDEX = Format("celery-index", 1)
#: This decides where stored results are found, so it must never change.
SHARDS = 16
#: No pack that we write is nearly this large once it is unpacked.
_LARGEST_PACK = 16 * 2**20
_MARK = re.compile(r"packed (\d+\.\d+) \w+")

ByKey = dict[str, list[Entry]]
#: The first and the last of a range of sequence numbers.
Span = tuple[int, int]


class Place(NamedTuple):
    shard: int
    fingerprint: bytes


def place_of(key: str) -> Place:
    digest = hashlib.blake2b(key.encode(), digest_size=5).digest()
    return Place(digest[0] % SHARDS, digest[1:])


class Listing(NamedTuple):
    """What the index says of a pack, or of one large body."""

    #: The inbox's sequence numbers that the pack stands for. They are 0 for a large body.
    first: int
    last: int
    #: When it was listed, by the server's clock.
    time: float
    #: Its binder has no name if there was nothing to store.
    slot: Slot
    #: The binder's size with this body in it, and when the binder was begun.
    binder_bytes: int
    binder_time: float
    #: Four bytes for each key in the pack, which tell a reader whether to fetch it.
    fingerprints: bytes
    #: The `time` of the latest pack with entries before it, by which a reader can miss that one.
    previous: float = 0.0


def mark(inbox: str, time: float) -> Message:
    """Return a pad that names the latest pack with entries, which no listing does yet."""
    return pad(inbox, f"packed {time} {new_id()}")


def marks_in(inbox: Iterable[Message]) -> list[float]:
    return [float(found[1]) for e in inbox if is_pad(e) and (found := _MARK.fullmatch(e.id))]


def index_message(channel: str, listings: Iterable[Listing]) -> Message:
    rows = (
        (
            [e.first, e.last, e.time, *e.slot, e.binder_bytes, e.binder_time, e.previous],
            e.fingerprints,
        )
        for e in listings
    )
    return Message(channel, join_rows(rows), metadata=INDEX.label)


def listings_in(message: Message) -> list[Listing]:
    if not INDEX.version_of(message):
        return []
    try:
        rows = split_rows(message.body, (int, int, float, str, int, str, int, float, float))
    except ValueError as error:
        logger.error("Ignoring a damaged message on %r: %s", message.channel, error)
        return []
    return [
        Listing(first, last, time, Slot(binder, position, name), size, begun, keys, previous)
        for (first, last, time, binder, position, name, size, begun, previous), keys in rows
    ]


def condensed(listings: Sequence[Listing]) -> list[Listing]:
    """Leave out the listings that no reader needs, and keep the sequence numbers they cover."""
    last_in_binder = {each.slot.binder: each for each in listings if each.slot.binder}
    kept: list[Listing] = []
    previous = None  # The place in `kept` of the last listing that has sequence numbers.
    for each in listings:
        needed = each.fingerprints or each is last_in_binder.get(each.slot.binder)
        if needed or (each.last and previous is None):
            previous = len(kept) if each.last else previous
            kept.append(each)
        elif each.last and previous is not None:
            kept[previous] = kept[previous]._replace(last=max(kept[previous].last, each.last))
    return kept


def pack(messages: Sequence[Message]) -> tuple[bytes, bytes]:
    """Return the fingerprints and the body of a pack. Both are empty if it has no entries."""
    found = [(each, entry) for each in messages if (entry := Entry.from_message(each))]
    latest = {entry.key: entry.timestamp for _, entry in found if entry.kind in VALUE_KINDS}
    rows = [
        ([each.metadata, each.tags, each.id, each.timestamp], each.body)
        for each, entry in found
        if entry.kind is not Kind.VALUE or entry.timestamp >= latest[entry.key]
    ]
    fingerprints = b"".join({place_of(entry.key).fingerprint for _, entry in found})
    return fingerprints, zlib.compress(join_rows(rows), 3) if rows else b""


def unpack(body: bytes, channel: str) -> ByKey:
    try:
        data = zlib.decompressobj().decompress(body, _LARGEST_PACK)
        return by_key(
            Message(channel, body, tags, metadata, name, timestamp=timestamp)
            for (metadata, tags, name, timestamp), body in split_rows(data, (str, dict, str, float))
            if all(isinstance(each, str) for each in tags.values())
        )
    except (ValueError, zlib.error) as error:
        logger.error("Ignoring a damaged pack from %r: %s", channel, error)
        return {}


def by_key(messages: Iterable[Message]) -> ByKey:
    grouped: ByKey = {}
    for message in messages:
        if entry := Entry.from_message(message):
            grouped.setdefault(entry.key, []).append(entry)
    return grouped


def gaps(spans: Iterable[Span], start: int) -> list[Span]:
    """Return the numbers from `start` on that no span covers, up to the end of the last span."""
    missing = []
    for first, last in sorted(spans):
        if first > start:
            missing.append((start, first - 1))
        start = max(start, last + 1)
    return missing


def beside(
    listings: Iterable[Listing], inbox: Sequence[Message]
) -> tuple[list[Listing], list[Span]]:
    """Return the listings that a reader needs beside an inbox, and the numbers that neither has.

    A pack is listed before it is stored, so it is of no use while the inbox has all its entries.
    """
    head, shown = inbox[0], [(each.sequence, each.sequence) for each in inbox]
    first_hole = next((first for first, _ in gaps(shown, head.sequence)), math.inf)
    needed = [
        each
        for each in listings
        if not (
            head.sequence <= each.first <= each.last < first_hole and each.time > head.timestamp
        )
    ]
    spans = [(each.first, each.last) for each in needed if 0 < each.first <= inbox[-1].sequence]
    return needed, gaps([*spans, *shown], min(spans, default=(1, 1))[0])
