"""A Kombu channel's two receivers, one for consumers that ack and one for those that do not.

They are closed with the channel, when the channel is dropped unclosed, or when the process exits.
"""

import atexit
import os
import weakref
from collections.abc import Callable

from kubemq_celery_common.threads import when_dropped

from .._model.window import Window
from .._store.queues import Queues
from .node import Node, acquire
from .receiver import Receiver


class Receivers:
    """It belongs to the connection's thread, and must not refer to its `owner`."""

    def __init__(self, owner: object, server: Queues, wake: Callable[[], None]) -> None:
        self._server, self._wake = server, wake
        self._owner = weakref.ref(owner)
        self._pid = os.getpid()
        self._limit = 0
        self._by_acks: dict[bool, Receiver] = {}
        self._node: Node | None = None
        self._cancel_clean_up: Callable[[], object] = bool

    def running(self) -> list[Receiver]:
        return list(self._by_acks.values())

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        if receiver := self._by_acks.get(True):
            receiver.set_limit(limit)

    def get(self, *, acks: bool, may_run_ahead: bool) -> Receiver:
        if not self._node:
            self._node, self._pid = acquire(self._server), os.getpid()
            self._cancel_clean_up = when_dropped(self._owner(), self.close)
            atexit.register(self.close)
        if acks not in self._by_acks:
            limit = self._limit if acks else 0
            window = Window(self._server.settings.max_batch_size, limit, may_run_ahead)
            self._by_acks[acks] = Receiver(self._node, window, self._wake, acks=acks)
        return self._by_acks[acks]

    def close(self) -> None:
        node, receivers = self._node, self.running()
        self._node, self._by_acks = None, {}
        if node and self._pid == os.getpid():
            self._cancel_clean_up()
            atexit.unregister(self.close)
            try:
                for receiver in receivers:
                    receiver.close()
            finally:
                node.release()
