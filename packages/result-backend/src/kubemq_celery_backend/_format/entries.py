"""The entries of the log, and the rules that decide between those of one key."""

import enum
import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kubemq_celery_common import Refused
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message

ENTRY = Format("celery-entry", 1)
#: No claim is believed for more than this many seconds, so a damaged one blocks nothing for good.
_LONGEST_CLAIM = 60


class Kind(str, enum.Enum):
    #: A value, which the next one replaces.
    VALUE = "value"
    #: A value that stands against later ones, until it expires or is erased.
    FINAL = "final"
    #: Leaves the key without a value.
    ERASED = "erased"
    #: Says that the key's value has been copied to a channel of its own.
    COPIED = "copied"
    #: A line of a chord's record, which nothing replaces.
    LINE = "line"
    #: Asks for the key, or renews a claim that was granted. Its note names the claimant.
    CLAIM = "claim"
    #: Stands for an entry in a newer format. Its note is the error for the key's readers.
    NEWER = "newer"


VALUE_KINDS = frozenset({Kind.VALUE, Kind.FINAL, Kind.ERASED})


class Slot(NamedTuple):
    """Where a body is: the binder, the body's number in it from 1, and the ID of its message."""

    binder: str
    position: int
    id: str


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    kind: Kind
    body: bytes = b""
    #: Seconds from `timestamp` until it expires, or 0 for never.
    lifetime: float = 0.0
    #: A short text that can be read without fetching the body.
    note: str = ""
    #: An entry that is sent twice, as after a timeout, counts once.
    id: str = field(default_factory=new_id)
    #: When the server first stored it. This puts a key's entries in order.
    timestamp: float = 0.0
    #: Where the body is, if it is too large for the channels that every reader downloads.
    slot: Slot | None = None

    @classmethod
    def from_message(cls, message: Message) -> "Entry | None":
        """Return None for a pad, and for a message that no release would write."""
        tags = message.tags
        try:
            if not ENTRY.version_of(message):
                return None
            lifetime = float(tags.get("lifetime", 0))
            timestamp = float(tags.get("stamp", message.timestamp))
            if not math.isfinite(lifetime + timestamp):
                return None
            slot = None
            if "binder" in tags:
                slot = Slot(tags["binder"], int(tags["position"]), tags["body"])
            note, kind = tags.get("note", ""), Kind(tags["kind"])
            return cls(tags["key"], kind, message.body, lifetime, note, message.id, timestamp, slot)
        except Refused as error:
            return cls(tags.get("key", ""), Kind.NEWER, note=str(error), id=message.id)
        except (KeyError, ValueError):
            return None

    def to_message(self, channel: str) -> Message:
        tags = {"key": self.key, "kind": self.kind.value}
        if self.lifetime:
            tags["lifetime"] = str(self.lifetime)
        if self.note:
            tags["note"] = self.note
        if self.timestamp:
            tags["stamp"] = str(self.timestamp)
        if slot := self.slot:
            tags.update(binder=slot.binder, position=str(slot.position), body=slot.id)
        return Message(channel, self.body, tags, ENTRY.label, self.id)

    def expired(self, now: float) -> bool:
        return bool(self.lifetime) and now >= self.timestamp + self.lifetime


def restamped(message: Message, channel: str) -> Message:
    """Return a stored message as one to send again, which keeps its place in the order."""
    tags = {"stamp": str(message.timestamp), **message.tags}
    return replace(message, channel=channel, tags=tags, expiration=0)


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """Return one key's entries, oldest first and each once, or raise if one cannot be read."""
    first: dict[str, Entry] = {}
    for entry in sorted(entries, key=lambda each: each.timestamp):
        if entry.kind is Kind.NEWER:
            raise Refused(entry.note)
        first.setdefault(entry.id, entry)
    return list(first.values())


def current_value(entries: Iterable[Entry], now: float) -> Entry | None:
    """Return the entry that holds a key's value, if it has one."""
    current = None
    for entry in entries:
        stands = current and current.kind is Kind.FINAL and not current.expired(entry.timestamp)
        if entry.kind is Kind.ERASED:
            current = None
        elif entry.kind in VALUE_KINDS and not stands:
            current = entry
    return None if current is None or current.expired(now) else current


def holder(entries: Iterable[Entry]) -> str:
    """Return the claimant who was last granted a key. The first claim wins until it lapses.

    Only the server's stamps count here, so all readers of the same entries agree.
    """
    claimant, ends = "", -math.inf
    for entry in entries:
        if entry.kind is Kind.CLAIM and (entry.note == claimant or entry.timestamp >= ends):
            claimant, ends = entry.note, entry.timestamp + min(entry.lifetime, _LONGEST_CLAIM)
    return claimant
