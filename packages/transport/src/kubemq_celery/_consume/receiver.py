"""One Kombu channel's receiving from stored queues: lending credit, and settling what it brings.

It has no thread. Shares arrive on the member's, chores run on the keeper's, and any thread may
settle a delivery. `_lock` guards the table and the credit, and only signals are sent under it.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.errors import as_connection_error
from kubemq_celery_common.messages import Message
from kubemq_celery_common.threads import keep_trying
from kubemq_celery_common.timings import timings

from .._model import envelope as env
from .._model.channels import front_channel, queue_channel
from .._model.credit import Credit, Line, Share
from .._model.journal import identity
from .._model.records import Record
from .._model.routing import QueueSpec
from .._model.window import Window
from .deliveries import Deliveries, Delivery
from .node import Node
from .screening import screen

logger = logging.getLogger(__name__)

Received = tuple[Delivery, env.Envelope]


class Receiver:
    def __init__(self, node: Node, window: Window, wake: Callable[[], None], *, acks: bool):
        self._node, self._wake, self.acks = node, wake, acks
        self._server, self._member, self._keeper = node.server, node.member, node.keeper
        self._error: ConnectionFailed | None = None
        self._lock = threading.Condition(threading.Lock())
        self._table, self._credit = Deliveries(window), Credit()
        #: Every queue that it has read, by its channel, and those that it has polled.
        self._specs: dict[str, QueueSpec] = {}
        self._polled: set[str] = set()
        #: What arrives for a polling read must not be handed back before the read wakes.
        self._awaited: Counter[str] = Counter()
        self._next_beat = 0.0
        node.attach(self)

    @property
    def error(self) -> ConnectionFailed | None:
        return self._error or self._member.error

    # Starting and stopping

    def set_limit(self, limit: int) -> None:
        with self._lock:
            self._table.window.limit = limit
            self._lend()
        self._wake()

    def consume(self, queue: QueueSpec, *, in_one_go: bool) -> None:
        """With `in_one_go`, return once what is waiting has arrived, as far as it fits."""
        channel = self._prepare(queue)
        with self._lock:
            self._table.resume(channel)
            if in_one_go:
                self._table.window.open_wide()
            room = self._table.window.room() - self._credit.lent if in_one_go else 0
        if room > 0:
            self._fetch(channel, room)
        self._node.review()

    def cancel(self, queue: str) -> bool:
        """What has arrived waits a moment, in order, in case the consumer resumes."""
        with self._lock:
            if queue_channel(queue) not in self._table.consumed:
                return False
            self._table.pause(queue_channel(queue))
            for line in self._credit.lines.values():
                if queue_channel(queue) in line.queues:
                    line.queues = [each for each in line.queues if each in self._table.consumed]
                    self._send([line])
        return True

    def close(self) -> None:
        """Hand everything back. What cannot be is left in the journal, for a sweep or a rescuer."""
        with self._lock:
            self._send(self._credit.route({}))
            self._table.consumed.clear()
            self._lock.wait_for(lambda: self.error or not self._credit.lent, timings.lease)
            is_in_doubt = self._credit.lent > 0
            remaining = self._table.clear() if not self._member.error else []
            self._credit.lines.clear()
        try:
            if is_in_doubt:
                self._keeper.look_for_strays(timings.lease)
            self._hand_back(sorted(remaining, key=lambda each: not each.delivered))
            if not self._member.error:
                self._keeper.write_notes()
        except KubeMQError as error:
            logger.warning("Leaving unsettled messages to be recovered: %s", error)
        finally:
            self._error = self.error or ConnectionFailed("The channel is closed")
            self._node.detach(self)

    # Delivering

    def next(self) -> Received | None:
        self.raise_if_failed()
        while True:
            with self._lock:
                if not (delivery := self._table.next()):
                    self._lend()
                    return None
            if envelope := self._screen(delivery):
                return delivery, envelope

    def get(self, queue: QueueSpec, *, fetch: bool = True) -> Received | None:
        """Take one message, from what this process has buffered or else from the server."""
        channel = self._prepare(queue)
        if fetch:
            self._polled.add(channel)
        while delivery := self._buffered(channel) or (fetch and self._fetch_one(channel)) or None:
            delivery.delivered = True
            with self._lock:
                self._table.all[delivery] = None
            if envelope := self._screen(delivery):
                return delivery, envelope
        return None

    def give_up(self, channel: str) -> Delivery | None:
        with self._lock:
            return self._table.take(channel)

    def settle(self, delivery: Delivery) -> None:
        with self._lock:
            if self._table.settle(delivery):
                self._keeper.settle([delivery.key])
                self._lend()
            is_waiting = self._table.window.awaits_consumer
        if is_waiting:
            self._wake()

    def reject(self, delivery: Delivery, requeue: bool, delay: float = 0) -> None:
        server, queue, message = self._server, self._specs[delivery.channel], delivery.message
        self.raise_if_failed()
        again = env.redelivery(message, failed=True)
        if delay:
            again.tags[env.DUE] = f"{server.client.now() + delay:.3f}"
        try:
            if delivery.is_dead:
                pass
            elif not requeue:
                server.dead_letter(queue.name, message, "rejected")
            elif server.settings.failed_too_often(queue, again):
                server.dead_letter(queue.name, again, "max_receive_count")
            else:
                server.send([server.placed(queue.name, again)])
        except KubeMQError as error:
            # Celery only logs a failed reject. Starting afresh gets the message delivered again.
            self._error = as_connection_error(error)
            self._wake()
            raise
        self.settle(delivery)

    def keep_failed(self, delivery: Delivery, **details: object) -> None:
        queue = self._specs[delivery.channel].name
        try:
            delivery.is_dead = self._server.dead_letter(
                queue, delivery.message, "failed", **details
            )
        except KubeMQError as error:
            with self._lock:
                is_held = self._table.settle(delivery)
            if is_held:  # Its ack must not count, so that it runs again.
                self._keeper.disown([delivery.key])
            else:
                keep_trying(
                    partial(self._server.dead_letter, queue, delivery.message, "failed", **details)
                )
            logger.error(
                "Could not yet keep the failed task %r: %s", env.name_of(delivery.message), error
            )

    def raise_if_failed(self) -> None:
        if error := self.error:
            raise error

    # What the node calls

    def wanted(self) -> dict[str, QueueSpec]:
        table = self._table
        return {
            channel: spec
            for channel, spec in self._specs.copy().items()
            if channel in table.consumed or channel in self._polled or table.is_parked(channel)
        }

    def report(self) -> tuple[set[str], Counter[str]]:
        with self._lock:
            return set(self._table.consumed), self._table.held()

    def on_share(self, share: Share, entries: list[Message]) -> bool:
        """Return False if the share is not for one of this receiver's lines."""
        with self._lock:
            if not (line := self._credit.lines.get(share.line)):
                return False
            if not line.hear(share, len(entries)):
                self._keeper.look_for_strays(0)
            now = time.monotonic()
            for entry in self._keeper.hold(entries):
                self._table.arrive(Delivery(share.queue, identity(entry), entry, now))
            self._lend()
            self._lock.notify_all()
        if entries:
            self._wake()
        return True

    def on_beat(self) -> None:
        if self.error:
            return self._wake()
        self._route()
        with self._lock:
            for line in list(self._credit.lines.values()):
                if self._has_gone(line.dispatcher):
                    del self._credit.lines[line.id]
                    if line.lent:  # It may have put a share in the journal, and never told us.
                        self._keeper.look_for_strays(0)
            if time.monotonic() >= self._next_beat:
                self._next_beat = time.monotonic() + timings.beat * 0.9
                self._send(self._credit.lines.values())
            self._lend()
            self._lock.notify_all()

    def do_chores(self) -> None:
        now = time.monotonic()
        with self._lock:
            parked = self._table.parked_before(now - timings.pause, self._awaited)
        try:
            self._hand_back(parked)
        finally:
            self._return_excess()

    # Credit

    def _prepare(self, queue: QueueSpec) -> str:
        self.raise_if_failed()
        if (channel := queue_channel(queue.name)) not in self._specs:
            self._node.serve(queue.name)
        self._specs[channel] = queue
        return channel

    def _route(self) -> None:
        by_dispatcher: dict[str, list[str]] = {}
        for channel in sorted(self._table.consumed.copy()):
            by_dispatcher.setdefault(self._node.claims.holder(channel), []).append(channel)
        live = {key: each for key, each in by_dispatcher.items() if not self._has_gone(key)}
        with self._lock:
            consumed = self._table.consumed  # It may have changed meanwhile.
            current = {key: [e for e in each if e in consumed] for key, each in live.items()}
            self._send(self._credit.route({key: each for key, each in current.items() if each}))

    def _has_gone(self, dispatcher: str) -> bool:
        member = self._member
        if dispatcher == member.address:
            return False
        return not member.is_seated(dispatcher) or member.is_silent(dispatcher)

    def _lend(self) -> None:
        window = self._table.window
        for line in self._credit.lend(window.room(), window.extra(time.monotonic())):
            self._member.tell(line.dispatcher, "want", line.want(with_queues=False))

    def _send(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._member.tell(line.dispatcher, "want", line.want())

    def _buffered(self, channel: str) -> Delivery | None:
        found = (each.give_up(channel) for each in self._node.receivers.copy())
        return next(filter(None, found), None)

    def _fetch_one(self, channel: str) -> Delivery | None:
        with self._lock:
            self._awaited[channel] += 1
        try:
            self._fetch(channel, 1)
            return self._buffered(channel)
        finally:
            with self._lock:
                self._awaited -= Counter([channel])

    def _fetch(self, channel: str, count: int) -> None:
        """Have a queue's dispatcher send up to `count` messages, and wait until it has."""
        patience = timings.silence + 3 * self._server.settings.connection_timeout
        deadline, line = time.monotonic() + patience, None
        while not (line and (line.messages or (line.serving and not line.lent))):
            self.raise_if_failed()
            if time.monotonic() > deadline:
                raise ConnectionFailed(f"The process that reads {channel!r} does not answer")
            self._node.review()
            dispatcher = self._node.claims.holder(channel)
            is_there = dispatcher and not self._has_gone(dispatcher)
            with self._lock:
                if is_there:
                    line = self._credit.open(Line(dispatcher, [channel], "sure", limit=count))
                    self._send([line])
                    self._await_end_of(line, deadline)
                if not (line and (line.messages or line.serving)):
                    self._lock.wait(timings.beat / 50)

    def _await_end_of(self, line: Line, deadline: float) -> None:
        lines = self._credit.lines
        is_over = lambda: self.error or not line.lent or line.id not in lines  # noqa: E731
        self._lock.wait_for(is_over, deadline - time.monotonic())
        if lines.pop(line.id, None):
            if line.lent:
                self._keeper.look_for_strays(timings.lease)
            line.queues = []
            self._send([line])

    # Settling without a consumer

    def _screen(self, delivery: Delivery) -> env.Envelope | None:
        try:
            envelope = screen(self._server, self._specs[delivery.channel], delivery.message)
        except KubeMQError as error:
            self._error = as_connection_error(error)
            raise self._error from error
        if envelope is None:
            self.settle(delivery)
        return envelope

    def _return_excess(self) -> None:
        now, window = time.monotonic(), self._table.window
        with self._lock:
            if window.is_quick(now) or self._credit.lent:  # A share on its way would overtake it.
                return
            excess = self._table.excess_before(now - timings.beat / 2)
            if not window.is_returning:
                return
        try:
            self._hand_back(excess, to_front=True)
            for channel in {each.channel for each in excess}:
                self._member.tell(self._node.claims.holder(channel), "returned", channel)
        finally:
            with self._lock:
                window.is_returning = False
                self._lend()

    def _hand_back(self, deliveries: list[Delivery], *, to_front: bool = False) -> None:
        """Return messages to their queues, through no fault of their own."""
        if not deliveries:
            return
        server, copies = self._server, []
        try:
            for each in deliveries:
                message, queue = each.message, self._specs[each.channel]
                copy = (
                    env.redelivery(message, failed=False) if each.delivered else env.copy(message)
                )
                copies.append(server.placed(queue.name, copy))
                if to_front and copy.channel == each.channel:
                    self._send_to_front(queue, copy)
            server.send(copies)
        except KubeMQError:
            self._keeper.disown(each.key for each in deliveries)
            raise
        self._keeper.settle(each.key for each in deliveries)

    def _send_to_front(self, queue: QueueSpec, copy: Message) -> None:
        if not self._server.with_priorities(queue).max_priority:
            copy.channel = front_channel(queue.name)
            self._server.registry.put(Record("uses", queue.name, (copy.channel,), lasting=True))
