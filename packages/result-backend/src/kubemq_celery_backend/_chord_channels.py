"""A chord in the per-task layout, at a fixed cost for each member.

It has three channels, whatever its size:

- The *log*.
- The *counter* numbers the log's lines. A send does not return its sequence number, but a
  member that adds a message and takes one gets a number that nobody else gets.
- The *gate* holds the lowest number at which the chord could be complete. Only a member that has
  reached it reads the log. It locks the gate meanwhile, so that one fires.

A server that can delete channels is rid of all three once the chord has fired.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator

from kubemq_celery_common import ConnectionFailed

from . import _chord
from ._chord import Chord, Persist
from ._chord_log import Part, Tally, line
from ._entries import Entry, Kind
from ._lock import Lock, renewing
from ._log_channel import LogChannel
from ._store import Store

_LOCK_PAUSE = 0.02


class ChannelChord(Chord):
    def __init__(self, store: Store, group_id: str, persist: Persist) -> None:
        super().__init__(persist)
        self._store, self._client, name = store, store.client, store.settings.group_channel
        self._log = LogChannel(store.client, store.surveyor, name(group_id, "chord-log"))
        self._counter = name(group_id, "chord-counter")
        self._gate = Lock(store.client, name(group_id, "chord-gate"), _chord.LEASE)

    def open(self) -> None:
        """Wait for the member that is firing an earlier run, or it could delete this one."""
        survey = self._persist(self._store.surveyor.survey)
        if not survey or survey.census[self._gate.channel].waiting:
            while self._persist(self._gate.is_held):
                time.sleep(_LOCK_PAUSE)

    def expect(self, size: int) -> None:
        """The gate keeps members from reading the log until the size is set."""

    def set_size(self, size: int) -> None:
        self._persist(lambda: self._append(line("size", size=size)))
        while not self._persist(lambda: self._gate.write(Entry(Kind.VALUE, b"%d" % size))):
            time.sleep(_LOCK_PAUSE)

    def add_member(self) -> None:
        added = line("added", token=secrets.token_hex(8))
        self._persist(lambda: self._append_numbered(added))

    def _append(self, text: bytes) -> None:
        self._log.append(Entry(Kind.VALUE, text))

    @contextlib.contextmanager
    def _turn_after(self, part: Part) -> Iterator[Callable[[], Tally | None]]:
        number = self._persist(lambda: self._append_numbered(part.to_line()))
        if not self._persist(lambda: self._lock_if_due(number)):
            yield lambda: None
            return
        next_due, complete = b"", False

        def read() -> Tally | None:
            nonlocal next_due, complete
            tally = Tally.of(self._log.read(number + 1))  # The size has no number.
            next_due = b"%d" % (number + tally.missing) if tally.missing else b""
            complete = not tally.missing
            return tally if complete else None

        with renewing(self._gate.acquire, _chord.LEASE):
            yield read
        # In this order, whatever a crash leaves behind still works.
        channels = self._counter, self._log.channel, self._gate.channel
        if not (complete and all(map(self._store.delete, channels))):
            self._persist(lambda: self._gate.release(next_due))

    def _append_numbered(self, text: bytes) -> int:
        """Append to the log, which then has at least as many lines as the number returned."""
        self._append(text)
        self._client.send(Entry(Kind.MARKER).to_message(self._counter))
        for message in self._client.take(self._counter):
            return message.sequence
        raise ConnectionFailed(f"KubeMQ does not show what was stored on {self._counter!r}")

    def _lock_if_due(self, number: int) -> bool:
        while True:
            gate = self._gate.read()
            if gate.kind is Kind.FINAL:
                # Its holder may have read the log before our line was there.
                due = gate.expired(self._client.now())
            elif not gate.body or number < _lowest_due(gate.body):
                return False
            else:
                due = True
            if due and self._gate.acquire():
                return True
            time.sleep(_LOCK_PAUSE)


def _lowest_due(gate: bytes) -> int:
    try:
        return int(gate)
    except ValueError:
        return 0  # Whoever then reads the log puts the gate right.
