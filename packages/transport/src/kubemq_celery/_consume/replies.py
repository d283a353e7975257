"""Private queues, on which a process awaits replies. They share one channel, named for its seat.

A channel for each would cost the server three files for a day. So the registry says which process
has a private queue, and one thread there sorts what arrives into queues in its memory.

The thread starts with the first such queue and lasts until the process exits. Any thread may use
`Replies`; `_lock` guards the table, and `_joining` is held to replace the node.
"""

import atexit
import contextlib
import logging
import math
import os
import threading
import time
from dataclasses import dataclass, field

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import PAGE
from kubemq_celery_common.timings import timings

from .._model import envelope as env
from .._model.channels import replies_channel, seat_of
from .._model.records import SHORTEST_LAPSE, Record
from .._model.routing import QueueSpec
from .._model.settings import TransportSettings
from .._registry.duty import Duty
from .._store.queues import Queues
from .._store.readers import QueueReader, close_all
from .inbox import Inbox
from .node import Node, acquire

logger = logging.getLogger(__name__)

_all: dict[tuple[int, TransportSettings], "Replies"] = {}


def replies_of(server: Queues) -> "Replies":
    key = (os.getpid(), server.settings)
    return _all.get(key) or _all.setdefault(key, Replies(server))


@dataclass
class _Private:
    spec: QueueSpec
    inbox: Inbox
    record: Record | None = None
    consumers: int = 0
    goes_at: float = field(default=math.inf)


class Replies:
    def __init__(self, server: Queues) -> None:
        self._server, self._registry = server, server.registry
        self._lock, self._joining = threading.Lock(), threading.Lock()
        self._queues: dict[str, _Private] = {}
        self._node: Node | None = None
        self._reader: QueueReader | None = None
        self._next_look = 0.0
        self._duty: Duty | None = None

    def inbox(self, name: str) -> Inbox | None:
        queue = self._queues.get(name)
        return queue.inbox if queue else None

    def declare(self, spec: QueueSpec) -> None:
        """A queue that another live process has declared stays with it, until we read it."""
        with self._lock:
            queue = self._queues.setdefault(spec.name, _Private(spec, Inbox(spec)))
            queue.goes_at = time.monotonic() + min(spec.expires, SHORTEST_LAPSE)
        self._own([queue], by_force=False)

    def use(self, name: str, consumers: int = 0) -> None:
        """Count a poll, or a consumer that comes or goes. A queue with none goes after a while."""
        if not (queue := self._queues.get(name)):
            return
        with self._lock:
            queue.consumers += consumers
            # With no expiry of its own, it was meant to go with its last consumer.
            brief = consumers < 0 and queue.spec.expires == math.inf
            lifetime = 6 * timings.again if brief else min(queue.spec.expires, SHORTEST_LAPSE)
            queue.goes_at = time.monotonic() + lifetime
        if consumers >= 0:
            self._own([queue], by_force=True)

    def delete(self, *names: str) -> None:
        with self._lock:
            gone = [self._queues.pop(name) for name in names if name in self._queues]
        self._registry.remove(*(each.record for each in gone if each.record))

    def _own(self, queues: list[_Private], *, by_force: bool) -> None:
        member, claiming = self._join().member, {}
        for queue in queues:
            current = self._registry.one("reply", queue.spec.name)
            owner = current.fields[1] if current else ""
            if owner != member.address and (by_force or not member.is_seated(owner)):
                self._registry.release(*filter(None, [queue.record]))
                claiming[self._registry.successor("reply", queue.spec.name, member.address)] = queue
        for record in self._registry.contest(*claiming):
            claiming[record].record = record
            self._registry.keep(record)

    def _join(self) -> Node:
        with self._joining:
            if not (node := self._node) or node.member.error:
                self._node = acquire(self._server)
                self._node.member.on_beat.append(self._wake)
                if node:
                    node.release()
            if not self._duty:
                self._duty = Duty("replies", self._step)
                self._duty.start()
                atexit.register(self._stop)
            assert self._node
            return self._node

    def _wake(self) -> None:
        if self._duty:
            self._duty.wake()

    def _step(self, duty: Duty) -> None:
        if not self._queues and self._node and self._node.member.error:
            return duty.wait(timings.again)  # Nothing needs the connection back.
        member = self._join().member
        channel = replies_channel(member.seat)
        if time.monotonic() >= self._next_look:
            self._look_after_queues(member.address)
        reader = self._reader
        if not reader or reader.is_outdated or reader.own_name != channel:
            close_all(filter(None, [reader]))
            self._reader = reader = QueueReader(self._server, channel, channel, self._confirm)
        if page := reader.poll(PAGE, duty.wake):
            reader.remove(page)
            for message in page:
                self._sort(message, member.seat)
        else:
            duty.wait(timings.again)

    def _confirm(self) -> None:
        assert self._node
        self._node.member.raise_if_failed()

    def _look_after_queues(self, address: str) -> None:
        now, queues = time.monotonic(), list(self._queues.values())
        self.delete(*(e.spec.name for e in queues if not e.consumers and now > e.goes_at))
        moved = [
            e for e in self._queues.copy().values() if e.record and e.record.fields[1] != address
        ]
        self._own(moved, by_force=False)
        self._next_look = now + timings.beat

    def _sort(self, message: Message, seat: int) -> None:
        name, envelope = message.tags.get(env.TO, ""), env.load(message.body)
        owner = self._registry.one("reply", name)
        if owner and (elsewhere := seat_of(owner.fields[1])) != seat:
            message.channel = replies_channel(elsewhere)
            self._server.send([env.copy(message)])
        elif envelope and (queue := self._queues.get(name)):
            expires = env.expires_at(message, queue.spec.ttl)
            queue.inbox.put(envelope, expires - self._server.client.now())
        else:
            logger.debug("Dropping a message for %r, which no longer exists.", name)

    def _stop(self) -> None:
        if self._duty and self._node and _all.get((os.getpid(), self._server.settings)) is self:
            self._duty.stop()
            close_all(filter(None, [self._reader]))
            with contextlib.suppress(KubeMQError):
                if not self._node.member.error:
                    self.delete(*self._queues)
            self._node.release()
