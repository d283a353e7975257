"""The entries of a journal, and its owner's count of them. No I/O.

A journal holds messages and notes, which name the messages that have been settled. So what its
owner still owes is the messages less the notes. A note always comes after its message, which
makes it safe to trim from the head.
"""

import json
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kubemq_celery_common.messages import Message

from ._backlog import BATCH_BYTES
from ._paging import identity

NOTE = "kombu-settled/1"

#: Trim after this many spent entries, or after this many seconds with any.
_TRIM_ENTRIES, _TRIM_AFTER = 256, 2.0

#: A batch is held for about the time that a pool with idle children takes to accept it.
_HOLD, _HOLD_EACH, _LONGEST_HOLD = 0.003, 0.001, 0.02
#: It is held this much longer for each BATCH_BYTES, as large bodies are slow to accept and to move.
_HOLD_FULL_BATCH = 0.2
_LONGEST_PAUSE = 64


def outstanding(entries: Sequence[Message]) -> list[Message]:
    """Return the messages among a journal's entries that were never settled."""
    settled = noted(entries)
    messages = {identity(entry): entry for entry in entries if entry.metadata != NOTE}
    return [message for key, message in messages.items() if key not in settled]


def noted(entries: Iterable[Message]) -> set[str]:
    return {key for entry in entries if entry.metadata == NOTE for key in json.loads(entry.body)}


@dataclass
class Book:
    """The journal of one queue. Messages are named by their `identity`."""

    channel: str
    used: bool = False
    #: The size of each entry on the channel.
    sizes: deque[int] = field(default_factory=deque)
    unsettled: int = 0
    spent_bytes: int = 0
    #: Passed on, and perhaps not on the channel yet. Their notes must wait.
    arriving: set[str] = field(default_factory=set)
    to_note: set[str] = field(default_factory=set)
    noted: set[str] = field(default_factory=set)
    trimmed_at: float = field(default_factory=time.monotonic)
    _pause: int = 0
    _paused_for: int = 0

    def time_to_hold(self, batch: Sequence[Message]) -> float:
        """Return how long the next batch may take to be settled, before it is moved here."""
        self._paused_for += 1
        if self._paused_for <= self._pause:
            return 0.0
        fullness = min(sum(len(message.body) for message in batch) / BATCH_BYTES, 1)
        return min(_HOLD + _HOLD_EACH * len(batch), _LONGEST_HOLD) + _HOLD_FULL_BATCH * fullness

    def held(self, in_vain: bool) -> None:
        """Each hold in vain doubles the number of batches until the next try."""
        self._pause = min(self._pause * 2 + 1, _LONGEST_PAUSE) if in_vain else 0
        self._paused_for = 0

    def needs_trim(self, retention: float) -> bool:
        age = time.monotonic() - self.trimmed_at
        spent = len(self.sizes) - self.unsettled
        if spent >= max(_TRIM_ENTRIES, self.unsettled) or self.spent_bytes >= BATCH_BYTES:
            return True
        if spent > 0 and age > _TRIM_AFTER and self.unsettled < _TRIM_ENTRIES:
            return True
        # A trim also rewrites the unsettled messages, which the server would otherwise forget.
        return bool(self.sizes) and age > retention / 4
