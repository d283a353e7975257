"""The one table of what a channel has taken from stored queues and not yet settled.

      expect         arrive         next            settle
    ---------> moving -----> ready -----> delivered ------> gone
                 |            ^ |             ^
         abandon |     resume | | pause       | next           recall
                 v            | v             |           .-------------> back on its queue
               stray         parked        offered ------'

A journaled delivery is on its queue or in its journal while it is moving, and in its journal from
then on. It leaves only by being settled, or as a stray, which a sweep returns to its queue. One
that is offered, or delivered from an offer, is on its queue until `recall` decides its fate.

Any thread may use the table. One lock guards it, and no I/O happens under that.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kubemq_celery_common.messages import Message

from .._model.envelope import Envelope
from .._model.journal import Account
from .._model.routing import QueueSpec
from .._model.window import Window


@dataclass(eq=False, slots=True)
class Delivery:
    queue: QueueSpec
    message: Message
    envelope: Envelope
    #: Its identity in the journal, or empty if it was settled on receipt.
    key: str
    #: Whether it counts against the prefetch limit.
    prefetched: bool
    delivered: bool = False
    #: Whether it was offered, and is still in its page.
    on_page: bool = False
    #: When a consumer could first have had it.
    since: float = math.inf


class Deliveries:
    """The callbacks must only wake a thread: the consumer's, the reader's and the keeper's."""

    def __init__(self, window: Window, on_ready: Callable[[], None]) -> None:
        self._on_ready = on_ready
        self.on_room: Callable[[], None] = lambda: None
        self.on_chore: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._window = window
        self._all: dict[Delivery, None] = {}
        self._ready: deque[Delivery] = deque()
        self._consumed: set[str] = set()
        self._parked: dict[str, tuple[float, list[Delivery]]] = {}
        self._accounts: dict[str, Account] = {}
        self._room_awaited: tuple[bool, int] | None = None
        self._offer: deque[Delivery] = deque()
        #: Delivered from the offer and not yet settled, oldest first.
        self._lent: dict[Delivery, None] = {}
        self._offer_moved_at = 0.0
        self._slowest, self._settled = 0.0, 0

    # The reader's side

    def room(self, acks: bool) -> int:
        with self._lock:
            return self._window.room(acks)

    def has_room(self, acks: bool, *, worthwhile: bool) -> bool:
        """Tell whether there is room. If not, `on_room` is called once there is."""
        with self._lock:
            wanted = self._window.worthwhile(acks) if worthwhile else 1
            found = self._window.room(acks) >= wanted
            self._room_awaited = None if found else (acks, wanted)
            return found

    def expect(self, deliveries: Sequence[Delivery]) -> None:
        with self._lock:
            for each in deliveries:
                self._all[each] = None
                self._window.prefetched += each.prefetched
                if each.key:
                    self._account(each).owe(each.key, len(each.message.body))

    def abandon(self, deliveries: Sequence[Delivery]) -> None:
        """Give up deliveries whose move was not confirmed."""
        with self._lock:
            for each in deliveries:
                if self._remove(each) and each.key:
                    self._account(each).disown(each.key, arrived=False)
        self.on_chore()

    def arrive(self, deliveries: Sequence[Delivery], *, for_consumers: bool) -> None:
        with self._lock:
            for each in deliveries:
                each.since = time.monotonic()
                if each.key:
                    self._account(each).length += 1
                if not for_consumers:
                    each.delivered = True
                elif each.queue.name in self._consumed:
                    self._ready.append(each)
                    self._window.buffered += 1
                else:
                    self._park(each)
        self._on_ready()

    def slowest(self) -> float:
        """Return the longest that a delivery took to be settled, of those since the last call.

        The first few of a window tell nothing, as idle children take them at once.
        """
        with self._lock:
            telling = self._settled >= max(self._window.prefetched, 1)
            slowest, self._slowest, self._settled = self._slowest, 0.0, 0
            return slowest if telling else math.inf

    def offer(self, deliveries: Sequence[Delivery]) -> None:
        """Let consumers have an open page's messages, within the prefetch limit, until `recall`."""
        with self._lock:
            self._offer.extend(deliveries)
            self._offer_moved_at = time.monotonic()
        self._on_ready()

    def offer_stuck_since(self) -> float | None:
        """Return since when the offer has been waiting for a consumer, or None if it is used up."""
        with self._lock:
            if self._lent:
                return next(iter(self._lent)).since
            return self._offer_moved_at if self._offer else None

    def recall(self) -> list[Delivery]:
        """End the offer, and return the deliveries from it that must now go to the journal."""
        with self._lock:
            unsettled, self._lent = list(self._lent), {}
            self._offer.clear()
            for each in unsettled:
                each.on_page = False
                if each.key:
                    self._account(each).owe(each.key, len(each.message.body))
            return unsettled

    def secured(self, recalled: Sequence[Delivery], *, confirmed: bool) -> None:
        with self._lock:
            for account in (self._account(each) for each in recalled if each.key):
                account.length += confirmed
                account.in_doubt |= not confirmed

    # The consumers' side

    def set_limit(self, limit: int) -> None:
        with self._lock:
            self._window.limit = limit
            self._room_changed()

    def resume(self, queue: QueueSpec) -> None:
        with self._lock:
            self._consumed.add(queue.name)
            _, parked = self._parked.pop(queue.name, (0, []))
            self._ready.extend(parked)
            self._window.buffered += len(parked)
            if queue.max_priority:
                self._window.open_wide()
            self._room_changed()

    def pause(self, queue: str) -> None:
        with self._lock:
            self._consumed.discard(queue)
            for each in [each for each in self._ready if each.queue.name == queue]:
                self._ready.remove(each)
                self._window.buffered -= 1
                self._park(each)
            if not self._consumed:
                self._window.shut()
            self._room_changed()

    def next(self) -> Delivery | None:
        with self._lock:
            if not self._ready and self._may_lend():
                return self._lend()
            if not self._ready:
                self._window.found_empty()
                self._room_changed()
                return None
            self._window.served()
            delivery = self._ready.popleft()
            delivery.delivered = True
            return delivery

    def next_parked(self, queue: str) -> Delivery | None:
        with self._lock:
            if parked := self._parked.get(queue, (0, []))[1]:
                parked[0].delivered = True
                return parked.pop(0)
            return None

    def settle(self, delivery: Delivery) -> None:
        with self._lock:
            if not self._remove(delivery):
                return
            now = time.monotonic()
            self._slowest = max(self._slowest, now - delivery.since)
            self._settled += 1
            if delivery.on_page:
                del self._lent[delivery]
                self._offer_moved_at = now
                if not (self._offer or self._lent):
                    self.on_room()
            elif delivery.key:
                self._account(delivery).settle(delivery.key, len(delivery.message.body))
                self.on_chore()
            if self._offer:
                self._on_ready()

    # The keeper's side

    def parked_before(self, moment: float) -> list[Delivery]:
        """Take out what has been parked since then. The caller must settle or `disown` each."""
        with self._lock:
            old = [queue for queue, (since, _) in self._parked.items() if since <= moment]
            return [each for queue in old for each in self._parked.pop(queue)[1]]

    def remaining(self) -> list[Delivery]:
        with self._lock:
            return list(self._all)

    def disown(self, delivery: Delivery) -> None:
        """Leave a journaled delivery for the next sweep to return."""
        with self._lock:
            if self._remove(delivery):
                self._account(delivery).disown(delivery.key, arrived=True)

    @contextmanager
    def accounts(self) -> Iterator[dict[str, Account]]:
        """Hold the lock, to read or change the account of each queue's journal."""
        with self._lock:
            yield self._accounts

    def _account(self, delivery: Delivery) -> Account:
        if (account := self._accounts.get(delivery.queue.name)) is None:
            account = self._accounts[delivery.queue.name] = Account(time.monotonic())
        return account

    def _may_lend(self) -> bool:
        if not (self._offer and (first := self._offer[0]).queue.name in self._consumed):
            return False
        return not (first.prefetched and 0 < self._window.limit <= self._window.prefetched)

    def _lend(self) -> Delivery:
        delivery = self._offer.popleft()
        delivery.delivered = delivery.on_page = True
        delivery.since = time.monotonic()
        self._all[delivery] = self._lent[delivery] = None
        self._window.prefetched += delivery.prefetched
        return delivery

    def _park(self, delivery: Delivery) -> None:
        self._parked.setdefault(delivery.queue.name, (time.monotonic(), []))[1].append(delivery)

    def _remove(self, delivery: Delivery) -> bool:
        if delivery not in self._all:
            return False
        del self._all[delivery]
        self._window.prefetched -= delivery.prefetched
        self._room_changed()
        return True

    def _room_changed(self) -> None:
        window = self._window
        if self._room_awaited and window.room(self._room_awaited[0]) >= self._room_awaited[1]:
            self._room_awaited = None
            self.on_room()
