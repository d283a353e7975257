"""The entries of a journal, and what its owner knows of them.

A journal holds messages and notes, which name the messages that have been settled. What its owner
still owes is the messages less the notes. A note is dropped only after the messages that it names.
"""

import json
import secrets
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from kubemq_celery_common.messages import Message

_NOTE = "kombu-settled/1"


def identity(message: Message) -> str:
    # Other producers need not make their IDs unique.
    return f"{message.id}/{zlib.crc32(message.body):x}"


def note(channel: str, settled: Iterable[str] = ()) -> Message:
    body = json.dumps(list(settled)).encode()
    return Message(channel, body, metadata=_NOTE, id=secrets.token_hex(8))


def is_note(entry: Message) -> bool:
    return entry.metadata == _NOTE


def noted(entries: Iterable[Message]) -> set[str]:
    """Return the identities that the notes among some entries name."""
    settled: set[str] = set()
    for entry in filter(is_note, entries):
        try:
            settled.update(json.loads(entry.body))
        except (RecursionError, TypeError, ValueError):
            continue  # At worst, its messages are delivered again.
    return settled


@dataclass
class Account:
    """An owner's knowledge of one journal. Messages are named by their `identity`.

    A message on the channel that is neither `owed` nor `settled` is a stray, which no consumer
    has, and must go back to its queue.
    """

    swept_at: float
    owed: Counter[str] = field(default_factory=Counter)
    settled: set[str] = field(default_factory=set)
    #: The part of `settled` that no note names yet.
    unnoted: set[str] = field(default_factory=set)
    #: Strays that are known to be there.
    strays: set[str] = field(default_factory=set)
    #: The channel has at least this many entries.
    length: int = 0
    settled_bytes: int = 0
    #: The size of the largest message since the journal was last clear.
    largest: int = 0
    #: Whether a sweep must look for strays.
    unswept: bool = False
    #: Whether a move was ever left unconfirmed, so that a stray could still turn up.
    in_doubt: bool = False

    def owe(self, key: str, size: int) -> None:
        self.largest = size if self.is_clear else max(self.largest, size)
        self.owed[key] += 1

    def settle(self, key: str, size: int) -> None:
        self.settled_bytes += size
        if self._discharge(key):
            self.settled.add(key)
            self.unnoted.add(key)

    def disown(self, key: str, *, arrived: bool) -> None:
        """Make a message a stray. Unless it `arrived`, it may still be on its queue instead."""
        self._discharge(key)
        self.settled.discard(key)
        self.unswept = True
        if arrived:
            self.strays.add(key)
        else:
            self.in_doubt = True

    def forget(self, keys: set[str]) -> None:
        """A sweep has taken these off the channel."""
        self.settled -= keys
        self.unnoted -= keys
        self.strays -= keys

    @property
    def is_clear(self) -> bool:
        """Whether the channel is known to have no message left."""
        return not (self.owed or self.settled or self.strays or self.in_doubt)

    def _discharge(self, key: str) -> bool:
        self.owed[key] -= 1
        if self.owed[key] <= 0:
            del self.owed[key]
        return key not in self.owed
