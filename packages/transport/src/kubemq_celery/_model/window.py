"""How many messages a channel may take. Times are from a monotonic clock.

A message that has been taken cannot go back to the head of its queue. So the window stays within
the prefetch limit, and also follows demand: it opens only once a consumer has asked for a message
and found none, and it widens from one as the consumer keeps coming back.
"""

from dataclasses import dataclass


@dataclass
class Window:
    max_batch: int
    #: The prefetch limit, or 0 for none, and the deliveries that count against it.
    limit: int = 0
    prefetched: int = 0
    #: Taken, and not yet passed to a consumer.
    buffered: int = 0
    _width: int = 1
    _asked: bool = False
    _served: bool = False

    def room(self, acks: bool) -> int:
        room = self._width - self.buffered if self._asked else 0
        return max(min(room, self.limit - self.prefetched) if self.limit and acks else room, 0)

    def worthwhile(self, acks: bool) -> int:
        """The room that is worth a short wait, as a turn costs about the same for one message."""
        return min(self._width, (self.limit + 1) // 2 if self.limit and acks else self._width)

    def served(self) -> None:
        self.buffered -= 1
        self._asked, self._served = False, True

    def found_empty(self) -> None:
        if self._served:
            self._width = min(self._width * 2, self.max_batch)
        self._asked, self._served = True, False

    def open_wide(self) -> None:
        self._width, self._asked = self.max_batch, True

    def shut(self) -> None:
        self._width, self._asked, self._served = 1, False, False
