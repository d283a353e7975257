"""A shard's index, which lists its packs and keeps track of how full its latest binder is."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import is_pad

from .._format.packs import Listing, condensed, index_message, listings_in
from .binders import report_dropped
from .channel import PAD_SECONDS, Channel

#: An index of this many records, or messages with the pads, is rewritten as one record.
_MOST_RECORDS, _MOST_MESSAGES = 12, 40
#: A pack is taken to be gone once this many reads in a row lack it, and find no dead reader.
_MOST_MISSES = 16


class Index:
    """Any thread may read it. Only the process that has the shard's turn may add to it."""

    def __init__(self, client: Client, name: str, retention: float) -> None:
        self._client, self._retention = client, retention
        self._lock = threading.Lock()  # guards the fields below, and is held during calls
        self.channel = Channel(client, name, expiring=True)
        self._head = ""  # The ID of the oldest message, when it last proved steady.
        self._parsed: dict[str, list[Listing]] = {}
        self._misses = 0
        self._given_up = 0.0  # Packs from before this time, by the server's clock, may be gone.

    def read(
        self, enough: Callable[[list[Listing]], bool] = lambda listings: False
    ) -> tuple[list[Listing], list[Message]] | None:
        """Return the listings and their messages, or None if the caller should try again."""
        with self._lock:
            messages, whole = self.channel.read(lambda some: enough(self._listings(some)))
            if not whole:
                time.sleep(PAD_SECONDS)  # It is full of pads, and another read would add more.
                return None
            head = messages[0]
            if head.id != self._head and not self.channel.is_steady(head):
                return None
            self._head = head.id
            return self._listings(messages), messages

    def read_all(self, marks: Sequence[float], upto: int | None) -> list[Listing] | None:
        """Like `read`, but return only listings, and None while they lack a pack.

        Slow peeks at a channel with a dead reader can agree by chance, and show a part of it.
        With `upto`, it may stop at the pack that ends with that sequence number.
        """

        def enough(listings: list[Listing]) -> bool:
            return any(e.last == upto for e in listings) and not self.lacks_a_pack(listings, marks)

        if not (listed := self.read(enough)):
            return None
        with self._lock:
            if self.lacks_a_pack(listed[0], marks):
                self._head, self._misses = "", self._misses + 1
                if self._misses < _MOST_MISSES:
                    return None
                self._given_up = self._client.now()
                report_dropped(self.channel.name)
            self._misses = 0
        return listed[0]

    def lacks_a_pack(self, listings: Sequence[Listing], marks: Iterable[float]) -> bool:
        """Tell whether listings or marks name a pack that is neither listed nor too old to be."""
        absent = {*marks, *(e.previous for e in listings)} - {e.time for e in listings}
        return max(absent, default=0) > max(self._given_up, self._client.now() - self._retention)

    def add(
        self,
        new: Sequence[Listing],
        read: tuple[list[Listing], list[Message]],
        has_turn: Callable[[], bool],
    ) -> None:
        """Add listings to those that were just `read`."""
        listings, messages = read
        records = sum(not is_pad(each) for each in messages)
        if records < _MOST_RECORDS and len(messages) < _MOST_MESSAGES:
            self._client.send(index_message(self.channel.name, new))
            return
        self._client.send(index_message(self.channel.name, condensed([*listings, *new])))
        if has_turn() and (copied := self.channel.lasting(messages)):
            self.channel.remove(copied)

    def _listings(self, messages: list[Message]) -> list[Listing]:
        known = self._parsed
        self._parsed = {each.id: known.get(each.id) or listings_in(each) for each in messages}
        oldest = self._client.now() - self._retention
        latest = {each.slot.id: each for some in self._parsed.values() for each in some}
        return sorted((e for e in latest.values() if e.time > oldest), key=lambda e: e.time)
