"""The one way to read a queue channel: peek at a page, store it elsewhere, and then take it.

A message is removed only after its copy is safe. We never use a Get, as one that is open when the
server crashes holds its messages for a year.

A take removes whatever is oldest, so only one reader may use a channel at a time. A crash can also
leave the server with a dead reader, which inherits all that a peek shows. So a reader checks that
two peeks agree, before its first take and after any surprise. Should a take still remove a message
that no peek has shown, the message goes straight back.
"""

import contextlib
import itertools
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from .client import Client
from .copies import COPY_TAG, key_of
from .errors import KubeMQError, TimedOut
from .messages import Message
from .reading import Peeker, is_pad
from .threads import keep_trying
from .timings import timings
from .unary import Pending

__all__ = ["PAGE", "Reader", "Stranding", "put_back"]

#: The most messages in a page.
PAGE = 256
#: Pages grow by this factor for as long as the reader is behind.
_GROWTH = 4
#: How many keys a reader remembers of its latest messages, and also of its first.
_KEYS = 2048
#: A peek that is open at a crash then offers its messages this often, plus a second.
_WATCH = 5
#: After this many pairs of peeks that differ, the channel is taken to have another reader.
_DISAGREEMENTS = 4
#: A dead reader offers what it inherits after 0.1 s, so two peeks that slow may agree by chance.
_SUSPICIOUSLY_SLOW, _SLOW_AGREEMENTS = 0.08, 3


class Stranding(KubeMQError):
    """Another reader, probably a dead one, hides some of a channel's messages."""


class Reader:
    """Used by one thread at a time, which must close it. Subclasses fill in the three hooks."""

    def __init__(self, client: Client, channel: str, position: int | None = None) -> None:
        self.client, self.channel = client, channel
        self.id = secrets.token_hex(4)
        #: The sequence number of the last message that was removed, if that is known.
        self.position = position
        #: The oldest message, if the last look found one that is still there.
        self.head: Message | None = None
        #: The sequence numbers of messages that are dealt with, and may still be on the channel.
        self.handled: set[int] = set()
        #: How many pads earlier readers are known to have left.
        self.inherited_pads = 0
        self._peeker = Peeker(client, channel)
        #: What the last peek showed, and for each message whether the caller was given it.
        self._shown: list[tuple[Message, bool]] = []
        self._trusted = self._behind = self._near_end = False
        self._width, self._last_pad, self._pads_going = 1, 0, 0
        self._first_keys: set[str] = set()
        self._latest_keys: OrderedDict[str, None] = OrderedDict()
        #: When the last look began, by the server's clock.
        self._asked_at = 0.0
        self._watch: Pending | None = None
        self._take: tuple[Pending, list[Message]] | None = None
        self._take_is_late = 0.0

    def before_take(self) -> None:
        """Raise unless this is still the channel's only reader."""

    def on_gap(self, count: int) -> None:
        """Hear that messages have gone which no reader of ours removed."""

    def on_stranding(self) -> None:
        """Hear of a `Stranding` before it is raised."""

    @property
    def pads(self) -> int:
        """How many of the channel's messages are pads that no take may have removed."""
        return max(self.inherited_pads + self._own_pads - self._pads_going, 0)

    @property
    def idle(self) -> bool:
        """Whether it is waiting for a message to arrive."""
        return bool(self._watch and not self._watch.done)

    @property
    def is_behind(self) -> bool:
        """Whether more messages were probably waiting behind the last page."""
        return self._width > 1

    @property
    def shows_end(self) -> bool:
        """Whether the last page had all of the channel's messages."""
        return any(self._peeker.number_of(each) for each, _ in self._shown)

    @property
    def removing(self) -> bool:
        """Whether `finish` would have to wait."""
        return bool(self._take and not self._take[0].done and time.monotonic() < self._take_is_late)

    def expect(self, count: int) -> None:
        """Say that the channel has at least this many messages, to spare pages their growth."""
        self._width = max(count, 1)

    def peek(self, most: int = PAGE) -> list[Message]:
        """Return some of the oldest messages, or none if the channel is empty."""
        self.stop_watching()
        pads_before, reached_end = self._peeker.pads_sent, False
        while not (reached_end and not self._own_pads):
            if page := self._read(most):
                return page
            reached_end |= self._peeker.pads_removed > pads_before
            if 0 < self._last_pad <= self._peeker.pads_removed:
                return []
        self.inherited_pads = 0
        return []

    def poll(self, most: int, wake: Callable[[], None], *, sure: bool = False) -> list[Message]:
        """Like `peek`, but if it returns nothing, `wake` is called when it is time to ask again.

        It then need not send a pad. But unless it must be `sure`, a message may be there already.
        """
        if self.idle:
            return []
        self.finish()
        watch, self._watch = self._watch, None
        if watch and (head := watch.result()):
            # A head that is not fresh may have expired since.
            fresh = self.client.now() - head.timestamp < timings.beat
            if page := self._read(most, [head] if fresh else None):
                return page
        elif watch:
            self.inherited_pads = 0  # The channel is empty, so they have aged out.
        while self._width > 1 or self._near_end or not self._trusted:
            if page := self._read(most):
                return page
        if sure and not watch and (page := self.peek(most)):
            return page
        self._asked_at = self.client.now()
        self._watch = self.client.watch(self.channel, _WATCH, wake)
        return []

    def pages(self, most: int = PAGE) -> Iterator[list[Message]]:
        """Yield all that the channel has now. A page is removed when the caller asks for more."""
        self.add_pad()
        self._last_pad = self._peeker.pads_sent
        try:
            while self._peeker.pads_removed < self._last_pad and (page := self.peek(most)):
                yield page
                if self._shown:  # The caller may have removed it.
                    self.remove(page)
                self.finish()
        finally:
            self._last_pad = 0
        if self._own_pads:
            self.peek(1)  # If only pads are left, this removes them.

    def add_pad(self) -> None:
        self.client.send(*self._peeker.new_pads(1))

    def await_pads(self) -> None:
        """Return once the server's count of the channel includes all of `pads`."""
        self._peeker.await_pads()

    def remove(self, messages: Sequence[Message], wake: Callable[[], None] = lambda: None) -> None:
        """Start to remove the first messages of the last page. `wake` then says to `finish`."""
        given = [index for index, (_, is_given) in enumerate(self._shown) if is_given]
        end = given[len(messages)] if len(messages) < len(given) else len(self._shown)
        doomed = [message for message, _ in self._shown[:end]]
        self._pads_going = sum(map(is_pad, doomed))
        self.before_take()
        self.handled.update(each.sequence for each in doomed)
        self._take = self.client.start_take(self.channel, end, wake), doomed
        patience = 1 + self.client.deadline(sum(len(each.body) for each in doomed))
        self._take_is_late = time.monotonic() + patience
        for key in map(key_of, messages):
            self._latest_keys[key] = None
            if len(self._first_keys) < _KEYS:
                self._first_keys.add(key)
            if len(self._latest_keys) > _KEYS:
                self._latest_keys.popitem(last=False)
        self._near_end = any(map(self._peeker.number_of, doomed))
        if self._near_end or not self._behind:
            self._width = 1
        else:
            self._width = min(end * _GROWTH, PAGE) if end == len(self._shown) else end
        self.head = self._shown[end][0] if end < len(self._shown) else None
        self._shown = []

    def finish(self) -> None:
        """Wait for the removal that is under way, if there is one."""
        if not self._take:
            return
        (take, doomed), self._take = self._take, None
        # Until the answer is known to be the expected one, nothing is certain.
        trusted, self._trusted, self.position = self._trusted, False, None
        handled = set(self.handled)
        surplus = partial(put_back, self.client, take, lambda each: each.sequence not in handled)
        if not take.wait(max(self._take_is_late - time.monotonic(), timings.beat)):
            surplus(self.channel)
            raise TimedOut(f"KubeMQ did not answer in time for {self.channel!r}")
        taken = take.messages()
        sequences = {each.sequence for each in taken}
        if not sequences <= self.handled:
            surplus(self.channel)
        for each in filter(is_pad, taken):
            number = self._peeker.number_of(each)
            self._peeker.pads_removed = max(self._peeker.pads_removed, number)
            self.inherited_pads = max(self.inherited_pads - (not number), 0)
        self._pads_going = 0
        self.handled -= sequences
        self._near_end = self._near_end and self._own_pads > 0
        if sequences == {each.sequence for each in doomed}:
            self._trusted, self.position = trusted, max(sequences)

    def stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()

    def close(self) -> None:
        self.stop_watching()
        self.finish()

    @property
    def _own_pads(self) -> int:
        return self._peeker.pads_sent - self._peeker.pads_removed

    def _read(self, most: int, found: list[Message] | None = None) -> list[Message]:
        """Look once. If that shows only pads and doubles, remove them and return nothing."""
        self.finish()
        count = max(min(most, self._width), self._own_pads if self._near_end else 1)
        self._asked_at = self._asked_at if found else self.client.now()
        if self._trusted and not found:
            found = self._peeker.peek(count)
            self._trusted = len(found) == self._peeker.asked
        if not (found and self._trusted and self._follows_on(found)):
            found = self._verify(count)
        self._behind = found[-1].timestamp < self._asked_at
        if page := self._choose(found, most):
            self.head = page[0]
        else:
            self.remove([])
            self.finish()
        return page

    def _follows_on(self, found: list[Message]) -> bool:
        first = (self.position or 0) + 1
        return all(each.sequence == first + index for index, each in enumerate(found))

    def _choose(self, found: list[Message], most: int) -> list[Message]:
        page: list[Message] = []
        keys: set[str] = set()
        self._shown = []
        for message in found:
            wanted = not (is_pad(message) or message.sequence in self.handled)
            if wanted and (tag := message.tags.get(COPY_TAG)):
                reader, _, key = tag.partition("/")
                known = key in keys or key in self._latest_keys or key in self._first_keys
                wanted = reader == self.id or not known
                keys.add(key)
            if wanted and len(page) == most:
                break
            self._shown.append((message, wanted))
            page += [message] if wanted else []
            if 0 < self._last_pad == self._peeker.number_of(message):
                break
        return page

    def _verify(self, count: int) -> list[Message]:
        """Return a page, once two peeks have agreed on the oldest message."""
        self._trusted, disagreements, agreements = False, 0, 0
        while disagreements < _DISAGREEMENTS:
            first, started = self._peeker.peek(1), time.monotonic()
            found = self._peeker.peek(max(count, 2))
            quick = time.monotonic() - started < _SUSPICIOUSLY_SLOW + 3 * self.client.round_trip()
            in_order = all(a.sequence < b.sequence for a, b in itertools.pairwise(found))
            full = len(found) == self._peeker.asked
            if not (first and full and in_order and found[0].sequence == first[0].sequence):
                disagreements, agreements = disagreements + 1, 0
                self._peeker.doubt_pads()
                time.sleep(_SUSPICIOUSLY_SLOW / 2)
            elif quick or (agreements := agreements + 1) == _SLOW_AGREEMENTS:
                before = found[0].sequence - 1
                if self.position is not None and before > self.position:
                    self.on_gap(before - self.position)
                self.handled = {each for each in self.handled if each > before}
                self._trusted, self.position = True, before
                return found
        self.before_take()  # The other reader may be the rightful one.
        self.on_stranding()
        raise Stranding(
            f"Another reader hides messages of {self.channel!r}: a dead one that a crash of the "
            "server left, or another client's. Workers work around it; try again in a moment."
        )


def put_back(
    client: Client, take: Pending, is_new: Callable[[Message], bool], channel: str
) -> None:
    """Send to a channel whatever a take has removed, or will remove, that `is_new`.

    This process has the only copy, so if that fails or must wait, a thread goes on trying.
    """
    left: list[Message] | None = None

    def send() -> None:
        nonlocal left
        if left is None:
            left = []  # If the take failed, there is nothing to try again.
            with contextlib.suppress(KubeMQError):
                left = [each for each in take.messages() if is_new(each) and not is_pad(each)]
        while left:
            # The channel's next reader may have peeked at it too, and then knows it by this tag.
            tags = {COPY_TAG: f"/{key_of(left[0])}", **left[0].tags}
            client.send(Message(channel, left[0].body, tags, left[0].metadata))
            del left[0]

    with contextlib.suppress(KubeMQError):
        if take.done:
            return send()
    keep_trying(send)
