"""A value that can be replaced, kept on a queue channel.

The server can append to a channel, show its oldest messages and remove its oldest messages.
Asked for more than there are, it waits a second. From that:

- The value is the record at the head of the channel, so a read is one peek.
- A writer appends its record, then removes what is ahead of it. The write counts from then.
- Removal cannot name its messages, so writers take turns in the order of their records: each
  waits until its predecessor is at the head. One that waits too long does the other's work.
- Whoever may be asking for more than there is appends a marker, which ends the wait. A marker
  at the head means that there is no value.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client

from ._records import Kind, Record, succession

#: Seconds that a peek gets before a marker is sent: if the channel may well be empty, if the
#: records are likely to be there, and if they were there before.
_PROMPT = 0.005
_LIKELY = 0.03
_PATIENT = 0.25
#: How long a writer gets to bring its record to the head, before it is taken for dead.
_TURN = 2.0
#: The most records that a writer looks at in one go.
_WINDOW = 128
#: Records can be hidden for 0.1 s when two peeks are the first on an idle channel, and for 2 s
#: after a restart, by a peek that was open when the server died. Sequence numbers give it away.
_READER_PAUSES = (0.01, 0.1, 0.2)
_WRITER_DOUBT = 3.0

#: Channels that this process has read. A plain set has no lock that a fork could leave held.
_known_channels: set[str] = set()
_MOST_KNOWN = 10_000


class Register:
    """`on_change` gets each record that this object moves to the head."""

    def __init__(
        self, client: Client, channel: str, on_change: Callable[[Record], None] = lambda _: None
    ) -> None:
        self._client, self._channel, self._on_change = client, channel, on_change
        self._markers: set[str] = set()
        self._removed_up_to = 0

    def glance(self, seconds: float) -> Record | None:
        """Return the head, waiting briefly for one. None proves nothing."""
        messages = self._client.glance(self._channel, 1, seconds)
        return Record.from_message(messages[0]) if messages else None

    def read(self) -> Record:
        """Return the head, which is a marker if there is no value.

        The channel is not empty afterwards, so the next writer will call its `on_change`.
        """
        head = self._head()
        for pause in _READER_PAUSES:
            if head.kind is Kind.MARKER and head.sequence > 1:
                time.sleep(pause)
                head = self._head()
        return head

    def write(self, record: Record, *, repeatable: bool = False) -> bool:
        """Store a record, and tell whether it was seen to take effect.

        It costs the server less if it is `repeatable`: if a late second copy would do no harm.
        """
        send = self._client.send_repeatable if repeatable else self._client.send
        send(record.to_message(self._channel))
        self._markers.clear()
        head, since, pause = 0, 0.0, 0.001
        place = 0  # The record's sequence number, once it has been seen.
        while True:
            view = self._peek(1, _PATIENT)
            if 0 < place < view[0].sequence and view[0].kind is not Kind.MARKER:
                return False  # A later writer has already replaced it.
            view = self._extend(view, record, place)
            place = view[-1].sequence if view[-1].id == record.id else 0
            if view[0].sequence != head:
                head, since, pause = view[0].sequence, time.monotonic(), 0.001
            waited = time.monotonic() - since
            if waited >= _WRITER_DOUBT or self._is_whole(view, record):
                outcome = self._advance(view, record, waited)
                if outcome is not None:
                    return outcome
            time.sleep(pause)
            pause = min(pause * 2, 0.05)

    def _head(self) -> Record:
        # A channel does not become empty again before retention ends, so a slow answer about
        # one that we know means a busy server. Markers would only add to its work.
        (head,) = self._peek(1, _PATIENT if self._channel in _known_channels else _PROMPT)
        if len(_known_channels) >= _MOST_KNOWN:
            _known_channels.clear()
        _known_channels.add(self._channel)
        return head

    def _extend(self, view: list[Record], record: Record, place: int) -> list[Record]:
        """Return the records from the head to this one, or enough to show that it has gone."""
        while True:
            for index, each in enumerate(view):
                if each.id == record.id or each.id in self._markers:
                    return view[: index + 1]
            if len(view) >= _WINDOW:
                return view
            count = min(_WINDOW, max(len(view), place - view[0].sequence) + 1)
            view = self._peek(count, _LIKELY)

    def _advance(self, view: list[Record], record: Record, waited: float) -> bool | None:
        """Do this writer's share. Return the write's outcome, or None to look again."""
        line, last = succession(view), view[-1]
        if last.id in self._markers:
            return False  # A later writer has already replaced it.
        if last.id != record.id:
            # It is beyond the window, so at best it comes next.
            at_best = replace(record, sequence=last.sequence + 1, timestamp=last.timestamp)
            if line and not line[-1].yields_to(at_best):
                return False
            if len(line) < 2 or waited >= _TURN * len(line):
                self._remove(view, at_best)
            return None
        current = line[-1]
        took_effect = current is last
        if current is view[0]:
            return took_effect
        writers_ahead = sum(each.kind is not Kind.MARKER for each in view[1:-1])
        my_turn = took_effect and (len(line) == 1 or line[-2] is view[0])
        if not my_turn and waited < _TURN * writers_ahead:
            return None
        if not self._remove(view[: view.index(current)], current):
            return None
        self._on_change(current)
        return took_effect

    def _remove(self, ahead: list[Record], keep: Record) -> bool:
        """Remove the records that are ahead of `keep`, and tell whether that is done."""
        removed = list(map(Record.from_message, self._client.take(self._channel, len(ahead))))
        # Others go in their place if a writer that was taken for dead was only slow, or if some
        # were hidden. Put back what should have stayed.
        lost = succession(
            each
            for each in removed
            if each.sequence >= keep.sequence
            or (each.sequence < ahead[0].sequence and not each.yields_to(keep))
        )
        if lost and (lost[-1].kind is Kind.FINAL or self.read().kind is Kind.MARKER):
            copy = Record(lost[-1].kind, lost[-1].body, lost[-1].lifetime)
            Register(self._client, self._channel, self._on_change).write(copy)
        self._removed_up_to = max((each.sequence for each in removed), default=0)
        return self._removed_up_to >= keep.sequence - 1

    def _is_whole(self, view: list[Record], record: Record) -> bool:
        """Tell whether a writer's view gives no sign of hidden records."""
        head = view[0]
        if view[-1].sequence - head.sequence != len(view) - 1:
            return False
        others_value = head.kind is not Kind.MARKER and head.id != record.id
        return others_value or head.sequence in (1, self._removed_up_to + 1)

    def _peek(self, count: int, patience: float) -> list[Record]:
        """Return the oldest `count` records, adding markers if there seem to be fewer."""
        client, channel = self._client, self._channel
        messages = client.glance(channel, count, patience)
        deadline = time.monotonic() + client.settings.connection_timeout
        while len(messages) < count:
            if time.monotonic() > deadline:
                raise ConnectionFailed(f"KubeMQ does not show what was stored on {channel!r}")
            marker = Record(Kind.MARKER)
            self._markers.add(marker.id)
            client.send_repeatable(marker.to_message(channel))
            # A longer view may be short of several records, if they were removed meanwhile.
            patience *= 2
            if count > 1 and patience < 1:
                messages = client.glance(channel, count, patience)
            else:
                messages = client.peek(channel, count)
        return sorted(map(Record.from_message, messages), key=lambda each: each.sequence)
