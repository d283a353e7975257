"""What the client sends and returns, as plain values."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

__all__ = ["Depth", "Limits", "Message", "ServerInfo", "in_batches"]


@dataclass(slots=True)
class Message:
    """A message on a queue channel, or an event."""

    channel: str
    body: bytes
    tags: dict[str, str] = field(default_factory=dict)
    metadata: str = ""
    #: Left empty, the server makes one.
    id: str = ""
    #: In seconds. Events have neither.
    delay: int = 0
    expiration: int = 0
    #: Set by the server: the place in the channel, and when it was stored, by the server's clock.
    sequence: int = 0
    timestamp: float = 0.0


def in_batches(messages: Iterable[Message], limit: int) -> Iterator[list[Message]]:
    """Unless it has only one message, the bodies of a batch stay within `limit` bytes."""
    batch: list[Message] = []
    size = 0
    for message in messages:
        if batch and size + len(message.body) > limit:
            yield batch
            batch, size = [], 0
        batch.append(message)
        size += len(message.body)
    if batch:
        yield batch


class ServerInfo(NamedTuple):
    host: str
    version: str
    started: int


class Limits(NamedTuple):
    """The longest delay and expiration that the server accepts, in seconds."""

    delay: int
    expiration: int


class Depth(NamedTuple):
    waiting: int
    #: 0 if the server does not tell.
    last_sequence: int = 0
    #: How many the store has deleted unread. The next read of the channel resets it.
    dropped: int = 0
