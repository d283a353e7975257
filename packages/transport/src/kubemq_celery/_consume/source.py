"""A consumer's standing with one channel: at most one waiting call, and perhaps the turn.

                 a message                a token           a message
    WATCHING ---------------> (backlog) --> ASKING --> LINGERING --------> (ready)
       ^                          ^          ^  |          |                 |  |
       |                          |          |  '- it tells of messages -----'  |
       '--------------------------|----------|-------------'  none for a second |
                                  '-- more --'-- no more --- the turn is passed -'

While messages keep coming, only the holder of the turn looks at the channel. Once they stop, each
consumer watches it with a peek, which needs no turn and costs a call every few seconds. Nobody
waits with a Get: Gets share 200 clients inside the server, so that would hold up other queues.

A consumer whose token keeps coming straight back is *alone*, and may linger again without passing.
"""

import enum
import time
from collections import deque
from collections.abc import Callable

from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import TimedOut
from kubemq_celery_common.messages import Message
from kubemq_celery_common.unary import Pending

from .._model.channels import queue_channel
from .._model.routing import QueueSpec
from .._store.depth import Gauge
from .._store.turn import LONGEST_TURN, Token, Turn

#: A peek that is open when the server is killed can hold a message back for this long, plus 1 s.
_WATCH = 5
#: After this many turns in a row, nobody else is taken to want one.
_ALONE_AFTER = 8
#: Seconds for which a consumer that is alone keeps a turn, and so for which a newcomer may wait.
_KEEP = 0.25


class Call(enum.Enum):
    WATCHING = enum.auto()
    ASKING = enum.auto()
    LINGERING = enum.auto()


class Source:
    """It belongs to the reader's thread."""

    def __init__(
        self,
        client: Client,
        gauge: Gauge,
        turn: Turn,
        queue: QueueSpec,
        level: int,
        on_done: Callable[["Source"], None],
    ) -> None:
        self.queue, self.level = queue, level
        self.channel = queue_channel(queue.name, level)
        #: None while it has no consumer, or else whether that consumer acks.
        self.acks: bool | None = None
        #: Whether the channel had messages when we last knew.
        self.backlog = False
        self.token: Token | None = None
        #: Since when its peeks have found nothing.
        self.idle_since: float | None = None
        self._client, self._gauge, self._turn = client, gauge, turn
        self._on_done = lambda: on_done(self)
        self._call: tuple[Call, Pending] | None = None
        #: The sequence numbers of the last two heads that were seen without the turn.
        self._sighted: deque[int] = deque(maxlen=2)
        #: The last token's sequence number, how many we have had in a row, and when it came.
        self._last_turn, self._in_a_row, self._turn_began = 0, 0, 0.0

    @property
    def waiting(self) -> bool:
        return self._call is not None

    @property
    def keep_until(self) -> float:
        """Until when nobody is likely to miss the turn that it holds."""
        return self._turn_began + _KEEP if self._in_a_row >= _ALONE_AFTER else 0.0

    def watch(self) -> None:
        self._in_a_row = 0
        self.idle_since = self.idle_since or time.monotonic()
        self._call = Call.WATCHING, self._client.watch(self.channel, _WATCH, self._on_done)

    def ask(self) -> None:
        self.idle_since = None
        self._call = Call.ASKING, self._turn.ask(self._on_done)

    def linger(self) -> None:
        self._call = Call.LINGERING, self._client.watch(self.channel, LONGEST_TURN, self._on_done)

    def pass_turn(self) -> None:
        if token := self.token:
            self.token, self.backlog = None, token.waiting > 0
            self._turn.pass_on(token)

    def advance(self) -> None:
        """Act on the call if it has ended. With no call after that, it is ready or in backlog."""
        if not (self._call and self._call[1].done):
            return
        (kind, call), self._call = self._call, None
        if kind is Call.ASKING:
            self._asked(call)
        elif head := call.result():
            self._saw(head)
        elif self.acks is not None:
            self.pass_turn()
            self.watch()

    def leave(self) -> None:
        """Stop waiting and pass the turn on. An ask goes on, or its token could be lost."""
        if self._call and self._call[0] is not Call.ASKING:
            self.hang_up()
        self.pass_turn()
        self.backlog, self.idle_since = False, None

    def wait(self, seconds: float) -> None:
        if self._call:
            self._call[1].wait(seconds)

    def hang_up(self) -> None:
        if self._call:
            self._call[1].close()
            self._call = None

    def _asked(self, call: Pending) -> None:
        try:
            self.token = self._turn.collect(call)
        except TimedOut:  # The line is long, so others are serving the channel.
            if self.acks is not None:
                self.backlog = False
                self.watch()
            return
        if self.token and (message := call.result()):
            self._in_a_row = self._in_a_row + 1 if message.sequence == self._last_turn + 1 else 0
            self._last_turn, self._turn_began = message.sequence, time.monotonic()
        if self.acks is None:
            return
        if not self.token:
            self.ask()
        elif len(self._sighted) == 2 and self._sighted[0] == self._sighted[1]:
            # Nobody took it, yet our last turn missed it: a peek takes longer than a turn.
            self.token.waiting = max(self.token.waiting, 1)
            self._sighted.clear()
        elif not self.token.waiting:
            self.linger()

    def _saw(self, head: Message) -> None:
        self.backlog, self.idle_since = True, None
        if self.token:
            self.token.waiting, self.token.size = self._gauge.behind(head), len(head.body)
        else:
            self._sighted.append(head.sequence)
