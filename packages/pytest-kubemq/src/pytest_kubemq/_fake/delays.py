"""The server's one line of delayed messages, which all queues share.

The server watches only the first so many of them. The rest wait their turn, however soon they
are due. It also files them by MessageID, so a second message with the same ID hides the first,
which keeps its place in the window until a restart.
"""

import functools
from collections import deque
from collections.abc import Callable

from kubemq.grpc import kubemq_pb2 as pb

from .._settings import Settings
from .clock import SECOND, Clock


class Delays:
    def __init__(
        self, clock: Clock, settings: Settings, release: Callable[[pb.QueueMessage], None]
    ) -> None:
        self._clock = clock
        self._settings = settings
        self._release = release
        self._watched: dict[str, pb.QueueMessage] = {}
        self._hidden: list[pb.QueueMessage] = []
        self._line: deque[pb.QueueMessage] = deque()

    def messages(self) -> list[pb.QueueMessage]:
        pending = [*self._hidden, *self._watched.values(), *filter(self._retained, self._line)]
        return sorted(pending, key=lambda message: message.Attributes.DelayedTo)

    def add(self, message: pb.QueueMessage) -> None:
        message.Attributes.Timestamp = self._clock.now()
        self._line.append(message)
        self._admit()

    def reload(self) -> None:
        """Read the line again from its start, as a restarted server does."""
        pending = [*self._hidden, *self._watched.values(), *self._line]
        self._line = deque(sorted(pending, key=lambda message: message.Attributes.Timestamp))
        self._watched, self._hidden = {}, []
        self._admit()

    def end(self, message: pb.QueueMessage) -> None:
        """Release a message now, if it is being watched."""
        if self._watched.get(message.MessageID) is message:
            del self._watched[message.MessageID]
            self._release(message)
            self._admit()

    def _retained(self, message: pb.QueueMessage) -> bool:
        age = self._clock.now() - message.Attributes.Timestamp
        return age < self._settings.retention_seconds * SECOND

    def _admit(self) -> None:
        window = self._settings.max_delayed_messages
        while self._line and len(self._watched) + len(self._hidden) < window:
            message = self._line.popleft()
            if not self._retained(message):
                continue
            if message.MessageID in self._watched:
                self._hidden.append(self._watched[message.MessageID])
            self._watched[message.MessageID] = message
            self._clock.call_at(message.Attributes.DelayedTo, functools.partial(self.end, message))
