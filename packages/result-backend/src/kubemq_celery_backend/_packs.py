"""Many entries of a shard in one message. No I/O.

The message's body is the fingerprints of the entries' keys, then the contents unless they are on
a page. The contents are a row for each entry, compressed.
"""

import hashlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kubemq_celery_common.messages import Message

from ._entries import SHARED_FORMAT, Entry, Kind, foreign, format_of
from ._rows import join_rows, split_rows

#: This decides where stored results are found, so it must never change.
SHARDS = 16
#: The fields of a row: kind, lifetime, ID, sequence, timestamp, key and page.
_ROW = (str, int | float, str, int, float, str, str)
#: No pack is larger once unpacked, as its entries came in one reply.
_LARGEST_CONTENTS = 128 * 2**20

ByKey = dict[str, list[Entry]]


class Place(NamedTuple):
    shard: int
    fingerprint: bytes


def place_of(key: str) -> Place:
    digest = hashlib.blake2b(key.encode(), digest_size=5).digest()
    return Place(digest[0] % SHARDS, digest[1:])


class Pack(NamedTuple):
    """Stands for all of a shard's entries with sequence numbers from `first` to `last`."""

    first: int
    last: int
    fingerprints: bytes = b""
    contents: bytes = b""
    page: str = ""
    id: str = ""
    #: Whether it only stands for a message of a newer format, which may cover any entries.
    newer: bool = False

    @classmethod
    def of(cls, run: Sequence[Entry]) -> "Pack":
        latest = {each.key: each for each in run}
        kept = [each for each in run if each.kind is not Kind.VALUE or latest[each.key] is each]
        contents = join_rows(
            [
                ([e.kind.value, e.lifetime, e.id, e.sequence, e.timestamp, e.key, e.page], e.body)
                for e in kept
            ]
        )
        fingerprints = b"".join(place_of(key).fingerprint for key in latest)
        return cls(run[0].sequence, run[-1].sequence, fingerprints, zlib.compress(contents))

    @classmethod
    def from_message(cls, message: Message) -> "Pack":
        if format_of(message) > SHARED_FORMAT:
            return cls(0, 0, newer=True)
        tags, body = message.tags, message.body
        try:
            first, last, split = (int(tags[name]) for name in ("first", "last", "split"))
        except (KeyError, ValueError):
            raise foreign(message) from None
        return cls(first, last, body[:split], body[split:], tags.get("page", ""), message.id)

    def to_message(self, channel: str) -> Message:
        tags = {
            "format": str(SHARED_FORMAT),
            "first": str(self.first),
            "last": str(self.last),
            "split": str(len(self.fingerprints)),
            "page": self.page,
        }
        return Message(channel, self.fingerprints + self.contents, tags, "pack")


def unpack(contents: bytes) -> list[Entry]:
    """Raise ValueError if the contents are not a pack's."""
    try:
        rows = split_rows(zlib.decompressobj().decompress(contents, _LARGEST_CONTENTS), _ROW)
        return [Entry(Kind(kind), body, float(life), *rest) for (kind, life, *rest), body in rows]
    except (OverflowError, zlib.error) as error:
        raise ValueError(str(error)) from None


def by_key(entries: Iterable[Entry]) -> ByKey:
    grouped: ByKey = {}
    for entry in entries:
        grouped.setdefault(entry.key, []).append(entry)
    return grouped


def runs(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Split entries wherever a sequence number is skipped."""
    ordered = enumerate(sorted(entries, key=lambda each: each.sequence))
    for _, run in itertools.groupby(ordered, lambda pair: pair[1].sequence - pair[0]):
        yield [entry for _, entry in run]


def first_gap(spans: Iterable[tuple[int, int]], first: int, last: int) -> tuple[int, int] | None:
    """Return the first and last of the lowest numbers that no span covers, if there are any."""
    for start, end in sorted([*spans, (last + 1, last + 1)]):
        if first > last:
            break
        if start > first:
            return first, min(start - 1, last)
        first = max(first, end + 1)
    return None
