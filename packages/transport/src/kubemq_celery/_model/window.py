"""How many messages a consumer may reserve. Times are from a monotonic clock.

A message that has been taken cannot go back to the head of its queue. So the window stays within
the prefetch limit, and also follows demand: it opens only once a consumer has asked for a message
and found none, and it widens from one as the consumer keeps coming back. Once it has widened, a
worker's stays open, or one that runs tasks on its own thread would idle after each few.

Asking for messages takes longer than running an empty task. So a consumer that is allowed to may
reserve past its limit, for as long as its messages are settled within milliseconds. It hands that
excess back when they are not, and no later message may then overtake those.
"""

from collections import deque
from dataclasses import dataclass, field

#: A consumer is quick if it has settled this many times its limit within this many seconds.
_TURNOVERS, _RECENT = 5, 0.25


@dataclass
class Window:
    max_batch: int
    #: The prefetch limit, or 0 for none.
    limit: int = 0
    may_run_ahead: bool = False
    #: Taken and not yet passed to a consumer, and passed on but not yet settled.
    buffered: int = 0
    delivered: int = 0
    #: Whether its excess is on the way back to the queue.
    is_returning: bool = False
    #: How many of those it has yet to get again. A second excess would have to wait behind them.
    _returned: int = 0
    _width: int = 1
    _asked: bool = False
    _served: bool = False
    _settled_at: deque[float] = field(default_factory=deque)

    @property
    def is_full(self) -> bool:
        return 0 < self.limit <= self.delivered

    @property
    def awaits_consumer(self) -> bool:
        """Whether nothing more will come until the consumer asks for a message."""
        return self.buffered > 0 or not self._asked

    @property
    def excess(self) -> int:
        """How many of the buffered messages are past the limit."""
        return min(self.buffered, self.buffered + self.delivered - self.limit) if self.limit else 0

    def room(self) -> int:
        is_open = self._asked or (self.may_run_ahead and self.limit and self._width > 1)
        room = self._width - self.buffered if is_open and not self.is_returning else 0
        if self.limit:
            room = min(room, self.limit - self.buffered - self.delivered)
        return max(room, 0)

    def extra(self, now: float) -> int:
        """Return the room past the limit, once filling it would double what is buffered."""
        if not self.is_quick(now) or self._returned or self.is_returning:
            return 0
        ahead = min(len(self._settled_at), self.max_batch)
        extra = ahead + self.limit - self.buffered - self.delivered - self.room()
        return extra if extra >= self.buffered else 0

    def is_quick(self, now: float) -> bool:
        while self._settled_at and self._settled_at[0] < now - _RECENT:
            self._settled_at.popleft()
        return 0 < _TURNOVERS * self.limit <= len(self._settled_at)

    def arrived(self) -> None:
        self.buffered += 1
        self._returned = max(self._returned - 1, 0)

    def return_excess(self) -> None:
        self._returned, self.is_returning = self.excess, True
        self.buffered -= self._returned

    def served(self) -> None:
        self.buffered -= 1
        self.delivered += 1
        self._asked, self._served = False, True

    def settled(self, now: float) -> None:
        self.delivered -= 1
        if self.may_run_ahead:
            self._settled_at.append(now)

    def found_empty(self) -> None:
        if self._served:
            self._width = min(self._width * 2, self.max_batch)
        self._asked, self._served = True, False

    def open_wide(self) -> None:
        self._width, self._asked = self.max_batch, True

    def shut(self) -> None:
        self._width, self._asked, self._served = 1, False, False
