"""One generation of a shard: its inbox, its index and the binders that the index points to.

A write is one send to the *inbox*. A peek shows only so many messages, so now and then a process
packs the inbox: it lists a pack in the index, stores the pack in a binder, and only then removes
what it copied. Every sequence number of the inbox is therefore in the inbox or in a listing. Each
listing also names the pack before it, and a *mark* in the inbox names the latest. A reader checks
all that, so as not to mistake a hidden entry for one that is absent or has expired.
"""

import bisect
import contextlib
import itertools
import math
import random
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import is_pad, pad
from kubemq_celery_common.signals import uninterrupted

from .._format.entries import Slot
from .._format.packs import (
    ByKey,
    Listing,
    Span,
    beside,
    by_key,
    mark,
    marks_in,
    pack,
    place_of,
    unpack,
)
from .._settings import BackendSettings
from .binders import Binders
from .cache import Cache
from .channel import Channel, DeadReader, View
from .index import Index
from .turn import turn

T = TypeVar("T")

#: A pack has at most this many bytes of bodies, and one body more.
_PACK_BYTES = 2**18
#: A reader packs an inbox that has this many pads, as every read leaves some. It does so only by
#: this chance, because all who read at the same time see the same pads.
_MOST_PADS, _CHANCE_TO_PACK = 96, 0.25
#: Seconds between two attempts. Messages that are hidden for a moment only show again by then.
_PAUSE = 0.05
#: A number that was drawn from a token of this age in seconds may be out of order.
_STALE_TOKEN = 0.07
#: What Python spends on an entry beside its body, roughly.
_OVERHEAD_BYTES = 500
#: The ID of the pad that ends an inbox which is no longer used.
_CLOSED = "closed"


class Number(NamedTuple):
    """What a counter gave out. Numbers of different generations cannot be compared."""

    generation: int
    value: int
    #: By the server's clock.
    time: float


class Snapshot(NamedTuple):
    """What a shard held at some time after `began`, by the monotonic clock."""

    began: float
    #: The inbox's oldest message, its entries, and the listings of everything before them.
    head: Message
    recent: ByKey
    listings: list[Listing]
    #: The sequence numbers that the server has dropped.
    dropped: list[Span]


class Shard:
    """Any thread may use it."""

    def __init__(
        self,
        client: Client,
        settings: BackendSettings,
        binders: Binders,
        unpacked: Cache[ByKey],
        number: int,
        generation: int,
    ) -> None:
        self._client, self._binders, self._unpacked = client, binders, unpacked
        self.number, self.generation = number, generation
        inbox, index, self._turns, self._counter = (
            settings.store_channel(role, number, generation)
            for role in ("inbox", "index", "turns", "counter")
        )
        self.index = Index(client, index, settings.server_retention)
        self._packing = threading.Lock()  # keeps all threads but one from packing by choice
        self._lock = threading.Lock()  # guards the inbox, and is held during calls
        self.inbox = Channel(client, inbox, expiring=False)
        self._reading = threading.Lock()  # guards the snapshot, and is taken before `_lock`
        self._snapshot: Snapshot | None = None

    def read(
        self,
        keys: Collection[str],
        since: float,
        after: float = -math.inf,
        *,
        growing: bool = False,
    ) -> ByKey:
        """Return the entries of each key, as of some time after `since`.

        Packs that were listed before `after`, by the server's clock, are left unread.
        The index is `growing` while the packs of an earlier generation are added to it.
        """
        snapshot = self._retrying(lambda: self._snapshot_since(since, growing))
        found = {key: list(snapshot.recent.get(key, ())) for key in keys}
        fingerprints = {key: place_of(key).fingerprint for key in keys}
        lowest = snapshot.head.sequence  # Later packs, or the inbox, have the numbers from here on.
        # A peek at a binder shows its earlier bodies too, so going backwards reads each binder
        # once.
        for listing in reversed(snapshot.listings):
            if listing.time < after:
                break
            if likely := [
                key for key, sign in fingerprints.items() if sign in listing.fingerprints
            ]:
                # A process that died after listing a pack leaves its entries to the next one.
                packed = self._open(listing.slot, expected=listing.first < lowest)
                for key in likely:
                    found[key][:0] = packed.get(key, ())
            lowest = min(lowest, listing.first or lowest)
        return found

    def pack(self) -> View:
        """Move the inbox's oldest messages to a pack, and return what the inbox held before."""
        with turn(self._client, self._turns) as has_turn:
            with self._lock:
                view = self._read_inbox()
            sizes = list(itertools.accumulate(len(each.body) for each in view.messages))
            messages = view.messages[: bisect.bisect(sizes, _PACK_BYTES) + 1]
            fingerprints, body = pack(messages)
            listed = self._retrying(self.index.read)
            with self._lock:
                if beside(listed[0], messages)[1] and not self._stays_as(view):
                    return view
            # Numbers that the server has dropped are listed too, so that readers need not wonder.
            first = messages[0].sequence
            first = max((each.last + 1 for each in listed[0] if 0 < each.last < first), default=1)
            earlier = [*marks_in(view.messages), *(e.time for e in listed[0] if e.fingerprints)]
            listing = self._binders.next_listing(listed[0], len(body))._replace(
                first=min(first, messages[0].sequence),
                last=messages[-1].sequence,
                fingerprints=fingerprints,
                previous=max(earlier, default=0.0),
            )
            self.index.add([listing], listed, has_turn)
            if body:
                self._binders.put(listing.slot, body)
            if latest := listing.time if body else listing.previous:
                self._client.send(mark(self.inbox.name, latest))
            if has_turn():
                with uninterrupted():
                    self.inbox.remove(messages)
        return view

    def tidy(self) -> None:
        """Pack, unless another thread is at it. Those who wait for the turn slow it down."""
        if self._packing.acquire(blocking=False):
            try:
                self.pack()
            finally:
                self._packing.release()

    def put_large(self, body: bytes) -> Slot:
        """Store a body in a binder, and return where."""
        self._binders.check_size(len(body))
        with turn(self._client, self._turns) as has_turn:
            listed = self._retrying(self.index.read)
            listing = self._binders.next_listing(listed[0], len(body))
            has_turn()  # This finds a dead reader, which would slow down every such write.
            self.index.add([listing], listed, has_turn)
        self._binders.put(listing.slot, body)
        return listing.slot

    def adopt(self, listings: Sequence[Listing]) -> None:
        """List packs of an earlier generation. They stay in their binders."""
        packs = [each._replace(first=0, last=0) for each in listings if each.fingerprints]
        if packs:
            with turn(self._client, self._turns) as has_turn:
                self.index.add(packs, self._retrying(self.index.read), has_turn)

    def draw(self, first: Message) -> Number | None:
        """Store a message, and then return a number above all that were drawn before.

        Return None if the number cannot be trusted to be that.
        """
        self._client.send_repeatable(first, pad(self._counter))
        for token in self._client.take(self._counter):
            # Only a dead reader changes their order, and it keeps a token for 0.1 s at the least.
            if self._client.now() < token.timestamp + _STALE_TOKEN:
                return Number(self.generation, token.sequence, token.timestamp)
        return None

    def close(self) -> None:
        """Tell whoever reads the inbox next that the shard has moved, even if it looks sound."""
        self._client.send(pad(self.inbox.name, _CLOSED))

    def _read_inbox(self) -> View:
        view = self.inbox.read()
        if any(each.id == _CLOSED for each in view.messages):
            raise DeadReader(f"A crash of the server has spoilt the shard of {self.inbox.name!r}")
        return view

    def _snapshot_since(self, since: float, growing: bool) -> Snapshot | None:
        with self._reading:
            if (known := self._snapshot) and known.began > since:
                return known
            began = time.monotonic()
            with self._lock:
                view = self._read_inbox()
                snapshot = self._check(began, view, known, growing) if view.whole else None
            if overfull := not view.whole:
                # Readers that arrive together can fill an inbox with pads. In turn, each sees it.
                view = self.pack()
                with self._lock:
                    snapshot = self._check(began, view, None, growing) if view.whole else None
            self._snapshot = snapshot or known
        if overfull:
            return snapshot
        if sum(map(is_pad, view.messages)) >= _MOST_PADS and random.random() < _CHANCE_TO_PACK:
            # This reader has its answer. If the trouble lasts, the one that must pack will raise.
            with contextlib.suppress(ConnectionFailed):
                self.tidy()
        return snapshot

    def _check(
        self, began: float, view: View, known: Snapshot | None, growing: bool
    ) -> Snapshot | None:
        """Return None if messages are missing that may turn up."""
        head, known = view.messages[0], None if growing else known

        def read_index(upto: int | None = None) -> list[Listing] | None:
            if growing:  # Packs are adopted in any order.
                return listed[0] if (listed := self.index.read()) else None
            return self.index.read_all(marks_in(view.messages), upto)

        if known and known.head.id == head.id:
            listings = known.listings
        elif head.sequence == 1 and not self.generation:
            listings = []
        elif (listed := read_index(None if self.generation else head.sequence - 1)) is not None:
            listings = listed
        else:
            return None
        listings, dropped = beside(listings, view.messages)
        if dropped and not (known and known.dropped == dropped):
            if not self._stays_as(view) or (listed := read_index()) is None:
                return None
            listings, dropped = beside(listed, view.messages)
        return Snapshot(began, head, by_key(view.messages), listings, dropped)

    def _stays_as(self, view: View) -> bool:
        """Tell whether what the inbox lacked stays missing, as when the server has dropped it."""
        head, shown = view.messages[0], {each.id for each in view.messages}
        self.inbox.steady_head(head)
        time.sleep(_PAUSE)
        again = self.inbox.read().messages[: len(view.messages)]
        return again[0].id == head.id and shown >= {each.id for each in again}

    def _open(self, slot: Slot, *, expected: bool) -> ByKey:
        if (entries := self._unpacked.get(slot.id)) is None:
            body = self._binders.get(slot, expected=expected)
            entries = unpack(body, self._binders.channel_of(slot)) if body else {}
            weight = sum(len(e.body) + _OVERHEAD_BYTES for some in entries.values() for e in some)
            if entries:
                self._unpacked.put(slot.id, entries, weight)
        return entries

    def _retrying(self, attempt: Callable[[], T | None]) -> T:
        deadline, failures = time.monotonic() + self._client.settings.connection_timeout, 0
        while (outcome := attempt()) is None:
            if time.monotonic() > deadline:
                raise ConnectionFailed(f"KubeMQ does not show all of {self.inbox.name!r}")
            time.sleep(min(failures, 10) * _PAUSE / 2)
            failures += 1
        return outcome
