"""Many entries of a shard in one message. No I/O.

The message's body is the fingerprints of the entries' keys, then the contents unless they are on
a page. The contents are compressed: a line of JSON with a row for each entry, then their bodies.
"""

import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kubemq_celery_common.messages import Message

from ._entries import SHARED_FORMAT, Entry, Kind, check_format

#: This decides where stored results are found, so it must never change.
SHARDS = 16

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

    @classmethod
    def of(cls, run: Sequence[Entry]) -> "Pack":
        latest = {each.key: each for each in run}
        kept = [each for each in run if each.kind is not Kind.VALUE or latest[each.key] is each]
        rows = [
            [e.kind.value, len(e.body), e.lifetime, e.id, e.sequence, e.timestamp, e.key, e.page]
            for e in kept
        ]
        contents = b"".join([json.dumps(rows).encode(), b"\n", *(each.body for each in kept)])
        fingerprints = b"".join(place_of(key).fingerprint for key in latest)
        return cls(run[0].sequence, run[-1].sequence, fingerprints, zlib.compress(contents))

    @classmethod
    def from_message(cls, message: Message) -> "Pack":
        check_format(message)
        tags, body = message.tags, message.body
        first, last, split = (int(tags[name]) for name in ("first", "last", "split"))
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


def unpack(contents: bytes) -> Iterator[Entry]:
    line, _, bodies = zlib.decompress(contents).partition(b"\n")
    start = 0
    for kind, size, *rest in json.loads(line):
        yield Entry(Kind(kind), bodies[start : start + size], *rest)
        start += size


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
