"""The table of what one receiver has been given and has not yet settled. It has no lock or I/O.

      arrive         next            settle
    ---------> ready -----> delivered ------> gone
                ^ |             ^
         resume | | pause       | take
                | v             |
               parked ----------'

Each is in the journal from before it arrives until after it is settled.
"""

import time
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass

from kubemq_celery_common.messages import Message

from .._model.window import Window


@dataclass(eq=False, slots=True)
class Delivery:
    #: Its queue's own channel, and its name in the journal.
    channel: str
    key: str
    message: Message
    arrived: float
    delivered: bool = False
    #: Whether it counts against the prefetch limit.
    prefetched: bool = False
    #: Whether it has a dead letter already.
    is_dead: bool = False


class Deliveries:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.all: dict[Delivery, None] = {}
        self.consumed: set[str] = set()
        self._ready: deque[Delivery] = deque()
        #: For each queue that has no consumer, since when, and what waits for one.
        self._parked: dict[str, tuple[float, deque[Delivery]]] = {}

    def is_parked(self, channel: str) -> bool:
        return channel in self._parked

    def held(self) -> Counter[str]:
        return Counter(each.channel for each in self.all)

    def arrive(self, delivery: Delivery) -> None:
        self.all[delivery] = None
        if delivery.channel in self.consumed:
            self._ready.append(delivery)
            self.window.arrived()
        else:
            self._lot(delivery.channel).append(delivery)

    def resume(self, channel: str) -> None:
        self.consumed.add(channel)
        _, parked = self._parked.pop(channel, (0, deque()))
        self._ready += parked
        self.window.buffered += len(parked)

    def pause(self, channel: str) -> None:
        self.consumed.discard(channel)
        self._lot(channel).extend(each for each in self._ready if each.channel == channel)
        self._ready = deque(each for each in self._ready if each.channel != channel)
        self.window.buffered = len(self._ready)
        if not self.consumed:
            self.window.shut()

    def next(self) -> Delivery | None:
        if not self._ready:
            self.window.found_empty()
        if not self._ready or self.window.is_full:
            return None
        delivery = self._ready.popleft()
        delivery.delivered = delivery.prefetched = True
        self.window.served()
        return delivery

    def take(self, channel: str) -> Delivery | None:
        """Remove a queue's oldest undelivered message from the table, for a polling read."""
        waiting = self._parked[channel][1] if channel in self._parked else self._ready
        if delivery := next((each for each in waiting if each.channel == channel), None):
            waiting.remove(delivery)
            self.window.buffered = len(self._ready)
            del self.all[delivery]
        return delivery

    def settle(self, delivery: Delivery) -> bool:
        if delivery not in self.all:
            return False
        del self.all[delivery]
        if delivery.prefetched:
            self.window.settled(time.monotonic())
        return True

    def parked_before(self, moment: float, awaited: Container[str]) -> list[Delivery]:
        """Take out what has waited for a consumer since then, unless its queue is `awaited`."""
        old = [c for c, (since, _) in self._parked.items() if since <= moment and c not in awaited]
        return self._take_out([each for channel in old for each in self._parked.pop(channel)[1]])

    def excess_before(self, moment: float) -> list[Delivery]:
        """Take out what is reserved past the limit, if it has waited since then."""
        if self.window.excess <= 0 or self._ready[-self.window.excess].arrived > moment:
            return []
        excess = [self._ready.pop() for _ in range(self.window.excess)]
        self.window.return_excess()
        return self._take_out(excess[::-1])

    def clear(self) -> list[Delivery]:
        self._ready.clear()
        self._parked.clear()
        self.window.buffered = 0
        return self._take_out(list(self.all))

    def _take_out(self, deliveries: list[Delivery]) -> list[Delivery]:
        """From here on only the caller has them, so no two threads hand one back."""
        for each in deliveries:
            del self.all[each]
        return deliveries

    def _lot(self, channel: str) -> deque[Delivery]:
        return self._parked.setdefault(channel, (time.monotonic(), deque()))[1]
