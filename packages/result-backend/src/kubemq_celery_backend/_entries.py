"""The stored format, and the rule that decides between a channel's entries. No I/O."""

import enum
import json
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.messages import Message

T = TypeVar("T")

#: The versions of what is stored on a channel for one task or group, and on shared channels.
PER_TASK_FORMAT, SHARED_FORMAT = 1, 2
_FORMAT_DIGITS = 3
#: Seconds beyond which no lock or claim is believed.
LONGEST_LEASE = 60


class UnreadableEntry(KubeMQError):
    """A channel holds something that this version cannot read."""


class ForeignMessage(UnreadableEntry):
    """No version wrote it."""


class Kind(str, enum.Enum):
    #: Says nothing. It gives a peek something to return, so that the peek need not wait.
    MARKER = "marker"
    #: A value, which the next one replaces.
    VALUE = "value"
    #: A value that stands against later ones until it expires or is reset.
    FINAL = "final"
    #: Replaces anything. With an empty body, it leaves no value.
    RESET = "reset"
    #: A line of a log on a shared channel, which nothing replaces.
    LINE = "line"
    #: Stands for a record of a newer format on a shared channel, and holds all of it.
    NEWER = "newer"


@dataclass(frozen=True, slots=True)
class Entry:
    kind: Kind
    body: bytes = b""
    #: Seconds from `timestamp` until it expires, or 0 for never. The server's own expiration is
    #: not used: it is capped at 12 hours, and it frees no space.
    lifetime: float = 0.0
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    #: Set by the server.
    sequence: int = 0
    timestamp: float = 0.0
    #: On a shared channel: the name of the channel that the entry would otherwise be on.
    key: str = ""
    #: On a shared channel: where the body is, if it was too large to keep here.
    page: str = ""
    #: Whether it replaces a final entry with the same body, as the holder of a lock does.
    renews: bool = False

    @classmethod
    def from_message(cls, message: Message) -> "Entry":
        check_format(message)
        tags = message.tags
        try:
            kind, lifetime = Kind(message.metadata), float(tags.get("lifetime", 0))
        except ValueError:
            raise foreign(message) from None
        return cls(
            kind,
            message.body,
            lifetime,
            message.id,
            message.sequence,
            message.timestamp,
            tags.get("key", ""),
            tags.get("page", ""),
            "renews" in tags,
        )

    @classmethod
    def or_marker(cls, message: Message) -> "Entry":
        """Where many tasks depend on a channel, a foreign message only keeps its place."""
        try:
            return cls.from_message(message)
        except ForeignMessage as error:
            _pass_over(error)
            return cls(Kind.MARKER, b"", 0, message.id, message.sequence, message.timestamp)

    @classmethod
    def on_shard(cls, message: Message) -> "Entry":
        """A record of a newer format is kept, and concerns only the readers of its key."""
        try:
            return cls.or_marker(message)
        except UnreadableEntry:
            body = json.dumps([message.metadata, message.tags]).encode() + b"\n" + message.body
            place = message.id, message.sequence, message.timestamp
            return cls(Kind.NEWER, body, 0, *place, message.tags.get("key", ""))

    def to_message(self, channel: str) -> Message:
        tags = {"format": str(SHARED_FORMAT if self.key else PER_TASK_FORMAT)}
        for name in ("lifetime", "key", "page", "renews"):
            if value := getattr(self, name):
                tags[name] = str(value)
        return Message(channel, self.body, tags, self.kind.value, self.id)

    @property
    def empty(self) -> bool:
        return not (self.body or self.page)

    def expired(self, now: float) -> bool:
        return bool(self.lifetime) and now >= self.timestamp + self.lifetime

    def yields_to(self, later: "Entry") -> bool:
        return (
            self.kind is not Kind.FINAL
            or later.kind is Kind.RESET
            or self.expired(later.timestamp)
            or (later.renews and later.body == self.body)
        )


def format_of(message: Message) -> int:
    version = message.tags.get("format", "")
    if not version.isdecimal() or len(version) > _FORMAT_DIGITS:
        raise foreign(message)
    return int(version)


def check_format(message: Message) -> None:
    if (version := format_of(message)) > SHARED_FORMAT:
        raise too_new(message.channel, f"format {version}")


def too_new(channel: str, what: str = "a newer format") -> UnreadableEntry:
    return UnreadableEntry(
        f"{channel!r} holds a record of {what}, but this version of kubemq-celery-backend reads "
        f"only up to format {SHARED_FORMAT}. Upgrade it."
    )


def readable(key: str, entries: list[Entry]) -> list[Entry]:
    if any(each.kind is Kind.NEWER for each in entries):
        raise too_new(key)
    return entries


def foreign(message: Message) -> ForeignMessage:
    return ForeignMessage(
        f"{message.channel!r} holds a message that kubemq-celery-backend did not write. "
        "Give each kind of backend its own result_channel_prefix."
    )


def by_id(messages: Iterable[Message], parse: Callable[[Message], T]) -> dict[str, T]:
    """Parse each message, and leave out foreign ones."""
    parsed: dict[str, T] = {}
    for message in messages:
        try:
            parsed.setdefault(message.id, parse(message))
        except ForeignMessage as error:
            _pass_over(error)
    return parsed


def _pass_over(error: ForeignMessage) -> None:
    warn_once(f"{error} The message is ignored.")


def succession(entries: Iterable[Entry]) -> list[Entry]:
    """Return the entries that took effect, oldest first. The last is the current one.

    Only the server's clock counts here, so that all clients agree.
    """
    line: list[Entry] = []
    for entry in entries:
        if entry.kind is not Kind.MARKER and (not line or line[-1].yields_to(entry)):
            line.append(entry)
    return line
