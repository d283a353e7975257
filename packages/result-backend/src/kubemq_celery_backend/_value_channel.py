"""A value that can be replaced, kept on a queue channel.

The server can append to a channel, show its oldest messages and remove its oldest messages.
Asked for more than there are, it waits a second. From that:

- The value is the entry at the head of the channel, so a read is one peek.
- A writer appends its entry, then removes what is ahead of it. The write counts from then.
- Removal cannot name its messages, so writers take turns in the order of their entries: each
  waits until its predecessor is at the head. One that waits too long does the other's work.
- Whoever may be asking for more than there is appends a marker, which ends the wait. A marker
  at the head means that there is no value.
- A final entry counts from when it is appended. A reader that is told of more entries than the
  head looks for one among them.

A writer that was taken for dead may yet go on, and remove a newer entry. It puts that back, but
readers see the gap, and it may die first. So the caller is told when to keep a copy elsewhere.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.census import Holding
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from ._entries import Entry, Kind, succession
from ._survey import FIRST_PATIENCE

#: Seconds that a peek gets before a marker is sent: if the entries are likely to be there, and
#: if they must be.
_LIKELY = 0.03
_PATIENT = 0.25
#: How long a writer gets to bring its entry to the head, before it is taken for dead.
_TURN = 2.0
_MOST_TURNS = 3
#: The most entries that a writer looks at in one go.
_WINDOW = 128
#: Entries can be hidden for 0.1 s when two peeks are the first on an idle channel, and for 2 s
#: after a restart, by a peek that was open when the server died. Sequence numbers give it away.
_READER_PAUSES = (0.01, 0.1, 0.2)
_WRITER_DOUBT = 3.0


class ValueChannel:
    """One thread's handle on a channel.

    `on_change` gets each entry that this object finds or makes current while it writes.
    `on_risk` is called before a write that a stalled writer could undo, and is told whether this
    writer is the one to overtake it. `parse` reads each message.
    """

    def __init__(
        self,
        client: Client,
        channel: str,
        on_change: Callable[[Entry], None] = lambda entry: None,
        on_risk: Callable[[bool], None] = lambda overtakes: None,
        parse: Callable[[Message], Entry] = Entry.from_message,
    ) -> None:
        self._client, self._channel = client, channel
        self._on_change, self._on_risk, self._parse = on_change, on_risk, parse
        self._markers: set[str] = set()
        self._removed_up_to = 0

    def glance(self, seconds: float = FIRST_PATIENCE) -> Entry | None:
        """Return the head of a channel that exists. None proves nothing."""
        messages = self._client.glance(self._channel, 1, seconds)
        return self._parse(messages[0]) if messages else None

    def inspect(self, holding: Holding) -> Entry | None:
        """Return the head of a channel that was lately seen with `holding`, and store nothing."""
        if not holding.waiting:
            return None
        oldest = holding.last_sequence - holding.waiting + 1
        head = self.glance()
        for pause in _READER_PAUSES:
            if head and (head.kind is not Kind.MARKER or head.sequence <= oldest):
                break
            time.sleep(pause)
            head = next(map(self._parse, self._client.peek(self._channel)), None)
        return self._look_behind(head, holding.last_sequence)

    def _look_behind(self, head: Entry | None, last: int) -> Entry | None:
        """Return the head, or a final entry up to `last` that has yet to be brought there."""
        for patience in _READER_PAUSES:
            if not head or head.sequence >= last:
                break
            if head.kind is Kind.FINAL and not head.expired(self._client.now()):
                break
            count = min(last - head.sequence + 1, _WINDOW)
            if messages := self._client.glance(self._channel, count, patience):
                line = succession(sorted(map(self._parse, messages), key=lambda e: e.sequence))
                return line[-1] if line and line[-1].kind is Kind.FINAL else head
            head = self.glance() or head  # The writer has probably removed some by now.
        return head

    def read(self) -> Entry:
        """Return the head, which is a marker if there is no value. This creates the channel."""
        (head,) = self._peek(1, _LIKELY)
        for pause in _READER_PAUSES:
            if head.kind is Kind.MARKER and head.sequence > 1:
                time.sleep(pause)
                (head,) = self._peek(1, _PATIENT)
        return head

    def write(self, entry: Entry) -> bool:
        """Store an entry, and tell whether it was seen to take effect."""
        self.append(entry)
        return self.bring_to_head(entry)

    def append(self, entry: Entry, *, repeatable: bool = False) -> None:
        """It costs the server less if it is `repeatable`: if a late copy would do no harm."""
        send = self._client.send_repeatable if repeatable else self._client.send
        send(entry.to_message(self._channel))

    def bring_to_head(self, entry: Entry) -> bool:
        """Finish the write of an entry that was appended, and tell whether it took effect."""
        self._markers.clear()
        head, since, pause = 0, 0.0, 0.001
        place = 0  # The entry's sequence number, once it has been seen.
        allowed = _MOST_TURNS * _TURN + self._client.settings.connection_timeout
        deadline = time.monotonic() + allowed
        while time.monotonic() < deadline:
            view = self._peek(1, _PATIENT)
            if 0 < place < view[0].sequence and view[0].kind is not Kind.MARKER:
                return False  # A later writer has already replaced it.
            view = self._extend(view, entry, place)
            place = view[-1].sequence if view[-1].id == entry.id else 0
            if view[0].sequence != head:
                head, since, pause = view[0].sequence, time.monotonic(), 0.001
            waited = time.monotonic() - since
            if waited >= _WRITER_DOUBT or self._is_whole(view, entry):
                outcome = self._advance(view, entry, waited)
                if outcome is not None:
                    return outcome
            time.sleep(pause)
            pause = min(pause * 2, 0.05)
        raise ConnectionFailed(f"A write to {self._channel!r} did not end within {allowed:g} s")

    def _extend(self, view: list[Entry], entry: Entry, place: int) -> list[Entry]:
        """Return the entries from the head to this one, or enough to show that it has gone."""
        while True:
            for index, each in enumerate(view):
                if each.id == entry.id or each.id in self._markers:
                    return view[: index + 1]
            if len(view) >= _WINDOW:
                return view
            count = min(_WINDOW, max(len(view), place - view[0].sequence) + 1)
            view = self._peek(count, _LIKELY)

    def _advance(self, view: list[Entry], entry: Entry, waited: float) -> bool | None:
        """Do this writer's share. Return the write's outcome, or None to look again."""
        line, last = succession(view), view[-1]
        if last.id in self._markers:
            return False  # A later writer has already replaced it.
        if last.id != entry.id:
            # It is beyond the window, so at best it comes next.
            at_best = replace(entry, sequence=last.sequence + 1, timestamp=last.timestamp)
            if line and not line[-1].yields_to(at_best):
                return False
            if len(line) < 2 or waited >= _TURN * min(len(line), _MOST_TURNS):
                self._remove(view, at_best)
            return None
        current = line[-1]
        took_effect = current is last
        if current is view[0] and not took_effect:
            return False
        writers_ahead = sum(each.kind is not Kind.MARKER for each in view[1:-1])
        my_turn = took_effect and (len(line) == 1 or line[-2] is view[0])
        if not my_turn and waited < _TURN * min(writers_ahead, _MOST_TURNS):
            return None
        # The channel's first writer has nothing to remove, so the second has nobody to fear.
        if took_effect and current.sequence > 2:
            self._on_risk(not my_turn)
        ahead = view[: view.index(current)]
        if ahead and not self._remove(ahead, current):
            return None
        self._on_change(current)
        return took_effect

    def _remove(self, ahead: list[Entry], keep: Entry) -> bool:
        """Remove the entries that are ahead of `keep`, and tell whether that is done."""
        removed = list(map(self._parse, self._client.take(self._channel, len(ahead))))
        # Others go in their place if a writer that was taken for dead was only slow, or if some
        # were hidden. Put back what should have stayed.
        lost = succession(
            each
            for each in removed
            if each.sequence >= keep.sequence
            # A channel that was deleted counts from 1 again.
            or (each.timestamp > keep.timestamp and each not in ahead)
            or (each.sequence < ahead[0].sequence and not each.yields_to(keep))
        )
        if lost and (lost[-1].kind is Kind.FINAL or self.read().kind is Kind.MARKER):
            copy = Entry(lost[-1].kind, lost[-1].body, lost[-1].lifetime)
            ValueChannel(self._client, self._channel, self._on_change, parse=self._parse).write(
                copy
            )
        self._removed_up_to = max((each.sequence for each in removed), default=0)
        return self._removed_up_to >= keep.sequence - 1

    def _is_whole(self, view: list[Entry], entry: Entry) -> bool:
        """Tell whether a writer's view gives no sign of hidden entries."""
        head = view[0]
        if view[-1].sequence - head.sequence != len(view) - 1:
            return False
        others_value = head.kind is not Kind.MARKER and head.id != entry.id
        return others_value or head.sequence in (1, self._removed_up_to + 1)

    def _peek(self, count: int, patience: float) -> list[Entry]:
        """Return the oldest `count` entries, adding markers if there seem to be fewer."""
        client, channel = self._client, self._channel
        messages = client.glance(channel, count, patience)
        deadline = time.monotonic() + client.settings.connection_timeout
        while len(messages) < count:
            if time.monotonic() > deadline:
                raise ConnectionFailed(f"KubeMQ does not show what was stored on {channel!r}")
            marker = Entry(Kind.MARKER)
            self._markers.add(marker.id)
            client.send_repeatable(marker.to_message(channel))
            # A longer view may be short of several entries, if they were removed meanwhile.
            patience *= 2
            if count > 1 and patience < 1:
                messages = client.glance(channel, count, patience)
            else:
                messages = client.peek(channel, count)
        return sorted(map(self._parse, messages), key=lambda each: each.sequence)
