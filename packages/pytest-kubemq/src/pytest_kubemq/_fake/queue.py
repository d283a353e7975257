"""One queue channel, and how its messages are shared among its readers.

Every Get, peek, receive and purge is a `Reader` for as long as it lasts. The queue pushes
messages at any reader with room in its window, whether or not that reader still listens. That is
why messages strand behind an open transaction, on the real server and so here.

Each unsettled message is in exactly one place: `_fresh`, `_parked` or one reader's `assigned`.
`_parked` is empty while there are readers.

A crash leaves the open readers in place, with no client. Such a dead reader never leaves, and is
pushed messages like any other. If it was a unary call, each of its messages is offered again when
its `ack_wait` has passed, but to the readers of that moment: alone, it gets the message back.
"""

import dataclasses
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kubemq.grpc import kubemq_pb2 as pb

from .._settings import Settings
from .clock import SECOND, Clock

# How long the messages that a leaving reader had not settled rest before they are offered again.
_REOFFER_SECONDS = 0.1


@dataclasses.dataclass(eq=False)
class Reader:
    window: int
    wake: Callable[[], None]
    # Nanoseconds until an unsettled message is offered again. A Get's is a year, so it has none.
    ack_wait: int | None = None
    inbox: deque[pb.QueueMessage] = dataclasses.field(default_factory=deque)
    assigned: set[int] = dataclasses.field(default_factory=set)
    # The part of `assigned` that a client has been sent, by sequence.
    held: dict[int, pb.QueueMessage] = dataclasses.field(default_factory=dict)
    # The part of `assigned` that came from a leaving reader and has not been offered again.
    inherited: set[int] = dataclasses.field(default_factory=set)
    reoffer_at: int = 0
    # Set only when a fresh message fills the window or finds it full, never by a second offer.
    full: bool = False
    # A reader outlives a crash. It then has no client but the dead one that is named here.
    dead_client: str = ""
    # When a dead reader's `ack_wait` ends, by sequence.
    due: dict[int, int] = dataclasses.field(default_factory=dict)


class Written(NamedTuple):
    sequence: int
    time: int
    size: int


class Queue:
    def __init__(self, clock: Clock, settings: Settings) -> None:
        self._clock = clock
        self._retention = int(settings.retention_seconds * SECOND)
        self._most_messages = settings.max_messages or math.inf
        self._most_bytes = settings.max_queue_bytes or math.inf
        self.size = 0
        # Deleted before any reader reached them. They count as waiting until one does.
        self.skipped = 0
        self.messages: dict[int, pb.QueueMessage] = {}
        # Everything within retention, settled or not.
        self.log: deque[Written] = deque()
        self.last_sequence = 0
        self.last_active = clock.now()
        self.was_read = False
        self.writers: set[str] = set()
        # Time that does not count towards retention. The log's times have it taken off.
        self._spared = 0
        self.readers: list[Reader] = []
        self._fresh: deque[int] = deque()
        self._parked: set[int] = set()

    @property
    def offered(self) -> int:
        """How many of the logged messages have been pushed at some reader."""
        return len(self.log) - len(self._fresh)

    def append(self, message: pb.QueueMessage) -> None:
        """Take ownership of `message`, which must not change from now on."""
        self.last_sequence += 1
        message.Attributes.Sequence = self.last_sequence
        message.Attributes.Timestamp = self.last_active = self._clock.now()
        if not self.log:
            self._clock.call_at(self.last_active + self._retention, self._drop_old)
        written = self.last_active - self._spared
        self.log.append(Written(self.last_sequence, written, message.ByteSize()))
        self.writers.add(message.ClientID)
        self.messages[self.last_sequence] = message
        self._fresh.append(self.last_sequence)
        self.size += self.log[-1].size
        self._drop_while(
            lambda: len(self.log) > self._most_messages or self.size > self._most_bytes
        )
        self._push()

    def join(self, window: int, wake: Callable[[], None], ack_wait: float | None = None) -> Reader:
        """Add a reader. `ack_wait` is in seconds."""
        if len(self.readers) == 1:
            self._resume_waits(self.readers[0])
        reader = Reader(window, wake, None if ack_wait is None else math.ceil(ack_wait * SECOND))
        self.readers.append(reader)
        self.was_read, self.skipped = True, 0
        for sequence in sorted(self._parked):
            self._give(reader, sequence)
        self._parked = set()
        self._push()
        return reader

    def settle(self, reader: Reader, sequence: int) -> None:
        """Remove a message for good. The freed window draws the next message at once."""
        self.messages.pop(sequence, None)
        reader.held.pop(sequence, None)
        self._release(reader, sequence)

    def abandon(self, reader: Reader, client: str) -> None:
        """Leave a reader to a client that is dead."""
        reader.dead_client = client
        reader.inbox.clear()
        for sequence in sorted(reader.assigned):
            self._start_wait(reader, sequence, self._clock.now())

    def spare(self, nanoseconds: int) -> None:
        """Leave this much of the coming time out of the ages of the channel and its messages."""
        self._spared += nanoseconds
        self.last_active += nanoseconds

    def leave(self, reader: Reader) -> None:
        self.readers.remove(reader)
        self.last_active = self._clock.now()
        unsettled, reader.assigned = reader.assigned, set()
        reader.inbox.clear()
        reader.held.clear()
        reader.inherited.clear()
        reader.due.clear()
        if not self.readers:
            self._parked = unsettled
            return
        for sequence, heir in zip(sorted(unsettled), itertools.cycle(self.readers)):
            heir.assigned.add(sequence)
            heir.inherited.add(sequence)
        when = self._clock.after(_REOFFER_SECONDS)
        for heir in self.readers[: len(unsettled)]:
            heir.reoffer_at = when
            self._clock.call_at(when, functools.partial(self._reoffer, heir, when))

    def _push(self) -> None:
        while self._fresh and not all(reader.full for reader in self.readers):
            reader = self._choose()
            if len(reader.assigned) >= reader.window:
                reader.full = True
                return
            self._give(reader, self._fresh.popleft())
            reader.full = len(reader.assigned) == reader.window

    def _choose(self) -> Reader:
        """The least busy reader with room. Equals take turns, as do all when none has room."""
        with_room = (reader for reader in self.readers if not reader.full)
        chosen = min(with_room, key=lambda reader: len(reader.assigned), default=self.readers[0])
        if chosen is self.readers[0]:
            self.readers.append(self.readers.pop(0))
        return chosen

    def _give(self, reader: Reader, sequence: int) -> None:
        reader.assigned.add(sequence)
        if reader.dead_client:
            self._start_wait(reader, sequence, self._clock.now())
        else:
            reader.inbox.append(self.messages[sequence])
            reader.wake()

    def _release(self, reader: Reader, sequence: int) -> None:
        reader.assigned.discard(sequence)
        reader.inherited.discard(sequence)
        reader.due.pop(sequence, None)
        if reader.full and len(reader.assigned) < reader.window:
            reader.full = False
            self._push()

    def _reoffer(self, heir: Reader, when: int) -> None:
        if heir.reoffer_at != when:  # A later inheritance has restarted the wait.
            return
        sequences, heir.inherited = sorted(heir.inherited), set()
        for sequence in sequences:
            self._pass_on(heir, sequence)

    def _pass_on(self, holder: Reader, sequence: int) -> None:
        reader = self._choose()
        self._give(reader, sequence)
        if reader is not holder:
            self._release(holder, sequence)

    def _start_wait(self, dead: Reader, sequence: int, since: int) -> None:
        if dead.ack_wait:
            dead.due[sequence] = due = since + dead.ack_wait
            self._clock.call_at(due, functools.partial(self._end_wait, dead, sequence, due))

    def _end_wait(self, dead: Reader, sequence: int, due: int) -> None:
        # A lone reader would pass the message to itself, over and over through each day that a
        # test skips. So its waits rest until another reader joins.
        if dead.due.get(sequence) == due and len(self.readers) > 1:
            self._pass_on(dead, sequence)

    def _resume_waits(self, lone: Reader) -> None:
        now = self._clock.now()
        for sequence, due in list(lone.due.items()):
            if lone.ack_wait and due <= now:
                self._start_wait(lone, sequence, now - (now - due) % lone.ack_wait)

    def _drop_old(self) -> None:
        lifetime = self._retention + self._spared
        cutoff = self._clock.now() - lifetime
        self._drop_while(lambda: self.log[0].time <= cutoff)
        if self.log:
            self._clock.call_at(self.log[0].time + lifetime, self._drop_old)

    def _drop_while(self, too_much: Callable[[], bool]) -> None:
        dropped = []
        while self.log and too_much():
            sequence, _, size = self.log.popleft()
            self.size -= size
            if self.messages.pop(sequence, None) is None:
                continue
            if self._fresh and self._fresh[0] == sequence:
                self._fresh.popleft()
                self.skipped += self.was_read
            else:
                dropped.append(sequence)
        self._parked.difference_update(dropped)
        for reader in self.readers:
            reader.inherited.difference_update(dropped)
            reader.assigned.difference_update(dropped)
            for sequence in dropped:
                reader.due.pop(sequence, None)
