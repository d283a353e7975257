"""Reading a queue channel to its end, on a server that does not say how much it holds.

A peek shows the oldest messages, and takes a second if it asks for more than there are. So a reader
first appends pads. While n of them are unseen, it can ask for n more than it has seen, and once one
of them shows, it has seen everything that was stored before it began.

A read that is open when the server is killed can stay behind as a *dead reader*, for good. The
server hands it whatever any later peek has shown, so such a channel never shows a message twice in
a row. That is how we recognize one.
"""

import itertools
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from kubemq_celery_common import AuthenticationFailed, ConnectionFailed
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import TooLarge
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import Peeker, is_pad, pad

from .._format.entries import new_id, restamped

#: Seconds after which a pad removes itself, on a channel whose pads do that.
PAD_SECONDS = 2
#: Our peeks are short only if another process has just removed messages. We suspect that
#: after this many seconds, and this long for each message.
_PATIENCE, _PER_MESSAGE = 0.06, 0.0002
#: The deadline of a peek allows for a reply of this size.
LARGEST_REPLY = 32 * 2**20
#: A read begins with at most this many pads.
_MOST_GROWTH = 64
#: A channel that shows a different oldest message this many times in a row has a dead reader.
_STRIKES = 8
#: Seconds by which our idea of the server's clock may lag.
_CLOCK_ERROR = 0.1
#: Seconds for which we try to store a message again that has been removed by mistake.
_PUT_BACK_SECONDS = 120


class DeadReader(ConnectionFailed):
    """A crash of the server has left a channel that hides its messages."""


class View(NamedTuple):
    #: In the order of their sequence numbers, pads included.
    messages: list[Message]
    #: False if the channel holds more than a peek can show.
    whole: bool


class Channel:
    """One thread at a time may read. With `expiring`, pads go by themselves and leave gaps."""

    def __init__(self, client: Client, name: str, *, expiring: bool) -> None:
        self._client, self.name = client, name
        self._expiration = PAD_SECONDS if expiring else 0
        #: The messages that the last read knew of, oldest first and without their bodies.
        self._known: list[Message] = []
        self._patience = _PATIENCE
        #: How many entries the last read found behind those. The next is likely to find as many.
        self._growth = 0

    def read(self, enough: Callable[[list[Message]], bool] = lambda messages: False) -> View:
        """Return the messages that were stored before this call, or only `enough` of them."""
        deadline = time.monotonic() + self._client.settings.connection_timeout
        self._patience = max(self._patience / 2, _PATIENCE)
        while (view := self._read_unless_changed(enough, deadline)) is None:
            self.steady_head()
            if time.monotonic() > deadline:
                raise ConnectionFailed(f"{self.name!r} keeps changing while it is read")
        return view

    def steady_head(self, expected: Message | None = None) -> Message:
        """Return the oldest message once it has shown twice in a row, or raise `DeadReader`."""
        for _ in range(_STRIKES):
            self._send_pads(1)
            head = self._peek_at_head()
            if head and expected and self._agree(expected, head):
                return head
            expected = head
        raise DeadReader(f"A crash of the server has left a dead reader on {self.name!r}")

    def is_steady(self, head: Message) -> bool:
        """Tell whether a message that a read has shown as the oldest really is."""
        return self._agree(head, self.steady_head(head))

    def _agree(self, before: Message, after: Message) -> bool:
        """Tell whether two peeks have shown the same oldest message, unless a pad has expired."""
        expired = self._client.now() + _CLOCK_ERROR > before.timestamp + self._expiration
        gone = bool(self._expiration) and is_pad(before) and expired
        return after.sequence == before.sequence or (gone and after.sequence > before.sequence)

    def lasting(self, messages: Iterable[Message]) -> list[Message]:
        """Leave out the pads that have expired or are about to."""
        if not self._expiration:
            return list(messages)
        oldest = self._client.now() - self._expiration / 2
        return [each for each in messages if not is_pad(each) or each.timestamp > oldest]

    def remove(self, copied: Collection[Message]) -> None:
        """Remove the oldest messages, which the caller has copied elsewhere.

        A take cannot name its messages. It gets others if the server changes their order, or if
        another process has removed these meanwhile, and then we store those again.
        """
        left = {(each.sequence, each.id) for each in copied}
        last = max(each.sequence for each in copied)
        while left:
            taken = self._client.take(self.name, len(left))
            self.put(each for each in taken if (each.sequence, each.id) not in left)
            left -= {(each.sequence, each.id) for each in taken}
            # Short of that, it was only pads that took the place of some.
            if not taken or any(each.sequence > last for each in taken):
                break

    def put(self, messages: Iterable[Message]) -> None:
        """Store messages that may have no other copy, sitting out a restart of the server."""
        left = [restamped(each, self.name) for each in messages if not is_pad(each)]
        deadline = time.monotonic() + _PUT_BACK_SECONDS
        while left:
            try:
                self._client.send(left[0])
                del left[0]
            except ConnectionFailed as error:
                if isinstance(error, AuthenticationFailed) or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def _read_unless_changed(
        self, enough: Callable[[list[Message]], bool], deadline: float
    ) -> View | None:
        """Return None if the oldest message changed meanwhile, or if time ran out."""
        pads = self._send_pads(1)
        if not (head := self._peek_at_head()):
            return None
        messages, has_room = [head], True
        seen = len(self.lasting(itertools.dropwhile(lambda e: e.id != head.id, self._known)))
        known = seen
        if known and self._growth > 1 and not self._expiration:
            pads += self._send_pads(self._growth)
        while not (whole := enough(messages) or _shows_any(messages, pads)) and has_room:
            if len(messages) >= seen:
                seen = len(messages)
                # Each pad costs later readers as much as an entry, and each peek repeats the last.
                # Only entries justify more, or readers would answer each other's pads with pads.
                entries = seen - sum(map(is_pad, messages))
                most = 4 if self._expiration else max(16, entries // 2)
                if (wanted := min(4 * len(pads), most)) > len(pads):
                    pads += self._send_pads(wanted - len(pads))
            if time.monotonic() > deadline:
                return None
            more, has_room = self._peek(seen + len(pads), self._patience)
            if more is None:
                self._patience = min(self._patience * 2, deadline - time.monotonic())
                # If the same message is still the oldest, all that we have seen is still there.
                again = None if self._expiration else self._peek_at_head()
                if not (again and again.sequence == head.sequence):
                    return None
            elif has_room and len(more) <= len(messages) and not _shows_any(more, pads):
                return None  # Our pads have expired, or are with a dead reader.
            elif more and self._agree(head, more[0]):
                messages = more
            else:
                return None
            seen = min(seen, len(messages))
        shown = {each.id for each in messages}
        entries = sum(not is_pad(each) for each in messages[known:]) if known else 0
        self._growth = min(entries * 5 // 4, _MOST_GROWTH)
        self._known = [
            Message("", b"", metadata=each.metadata, id=each.id, timestamp=each.timestamp)
            for each in messages
        ] + [each for each in pads if each.id not in shown]
        return View(messages, whole)

    def _send_pads(self, count: int) -> list[Message]:
        pads = [pad(self.name, new_id(), self._expiration) for _ in range(count)]
        if count == 1:
            self._client.send(pads[0])
        else:
            # If these are not stored, the next peek is late and sends its own, or raises.
            self._client.start_sending(pads)
        return pads

    def _peek_at_head(self) -> Message | None:
        peeker = Peeker(self._client, self.name, self._expiration, patience=_PATIENCE)
        return next(iter(peeker.peek(1)), None)

    def _peek(self, count: int, patience: float) -> tuple[list[Message] | None, bool]:
        """Return the oldest messages, and whether the server allowed a peek of that many.

        A late peek is given up, and returns None. It may only have stood in line behind others,
        and to fill it up with pads would then make all of them slower still.
        """
        asked = count
        while True:
            asked = min(asked, self._client.most_in_a_read())
            call = self._client.start_peek(self.name, asked, LARGEST_REPLY)
            if not call.wait(patience + 2 * self._client.round_trip() + asked * _PER_MESSAGE):
                call.close()
                return None, True
            try:
                distinct = {each.sequence: each for each in call.messages()}
            except TooLarge:
                if asked == 1:
                    raise
                asked = asked * 3 // 4
            else:
                return [distinct[each] for each in sorted(distinct)], asked == count


def _shows_any(messages: Iterable[Message], pads: Iterable[Message]) -> bool:
    return not {each.id for each in messages}.isdisjoint(each.id for each in pads)
