"""Kombu's channel, which sends each operation to a stored queue or to a listener."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from amqp.protocol import queue_declare_ok_t
from kombu.exceptions import ChannelError
from kombu.transport import base, virtual
from kombu.utils.uuid import uuid

from kubemq_celery_common import AuthenticationFailed, ConnectionFailed, Refused
from kubemq_celery_common.errors import as_connection_error
from kubemq_celery_common.messages import Message
from kubemq_celery_common.timings import timings

from ._consume.deliveries import Delivery
from ._consume.inbox import Inbox
from ._consume.listener import Listener
from ._consume.receiver import Received, Receiver
from ._consume.receivers import Receivers
from ._consume.replies import replies_of
from ._maintenance.standby import stand_by
from ._model.channels import queue_channel
from ._model.envelope import FAILURES, Envelope, is_transient, number, task_of
from ._model.records import Record
from ._model.routing import Binding, QueueSpec, is_listener
from ._publish.batch import PublishBatch
from ._publish.exchanges import Exchanges
from ._store import counts
from ._store.queues import Queues
from ._store.readers import visit

_LONGEST_TRACEBACK = 2**14

#: A message that has not been settled: where it came from, and what it is there.
_Unacked = tuple[Receiver, Delivery] | tuple[Inbox, Envelope]


class _Consumer(NamedTuple):
    queue: str
    no_ack: bool
    callback: Callable[[Any], Any]
    #: Kept in the registry while it runs.
    records: list[Record]
    inbox: Inbox | None


class Channel(virtual.Channel):  # type: ignore[misc]
    """A KubeMQ channel, in Kombu's sense. Any thread may ack and reject."""

    supports_fanout = True
    do_restore = False

    _tags = itertools.count(1)

    def __init__(self, connection: Any, **kwargs: Any) -> None:
        super().__init__(connection, **kwargs)
        self._transport = connection
        self._queues: Queues = connection._queues
        self._exchanges: Exchanges = connection._exchanges
        self._listeners: dict[str, Listener] = connection._listeners
        self._by_tag: dict[str, _Consumer] = {}
        self._unacked: dict[str, _Unacked] = {}
        self._receivers = Receivers(self, self._queues, connection._doorbell.ring)
        self._stands_by = False
        self._next_consumer = 0
        self._tag_prefix = uuid()

    # Declaring

    def prepare_queue_arguments(self, arguments: dict[str, Any], **kwargs: Any) -> Any:
        return base.to_rabbitmq_queue_arguments(arguments, **kwargs)

    def exchange_declare(
        self, exchange: str = "", type: str = "direct", *a: Any, **kw: Any
    ) -> None:
        if (type or "direct") not in self.exchange_types:
            raise Refused(f"KubeMQ has direct, topic and fanout exchanges, but not {type!r}")
        super().exchange_declare(exchange, type, *a, **kw)

    def exchange_delete(self, exchange: str, if_unused: bool = False, **kwargs: Any) -> None:
        if if_unused and any(each.exchange == exchange for each in self._exchanges.bindings()):
            return
        self._exchanges.delete_exchange(exchange)
        self.state.exchanges.pop(exchange, None)

    def queue_declare(self, queue: str = "", passive: bool = False, **kwargs: Any) -> Any:
        """Only a passive declaration reports the size, which costs the server a scan."""
        queue = queue or f"amq.gen-{uuid()}"
        if passive and not self._exchanges.exists(queue):
            raise ChannelError(
                f"NOT_FOUND - no queue {queue!r}", (50, 10), "Channel.queue_declare", "404"
            )
        if passive:
            return queue_declare_ok_t(queue, self._size(queue), 0)
        flags = [bool(kwargs.get(each)) for each in ("durable", "auto_delete", "exclusive")]
        self._exchanges.declare(
            spec := QueueSpec.declared(queue, kwargs.get("arguments") or {}, *flags)
        )
        if spec.private:
            replies_of(self._queues).declare(spec)
            if kwargs.get("exclusive"):
                self._transport._exclusive.add(queue)
        return queue_declare_ok_t(queue, 0, 0)

    def queue_bind(self, queue: str, exchange: str = "", routing_key: str = "", **_: Any) -> None:
        binding = self._binding(queue, exchange, routing_key)
        if binding.queue:
            self._exchanges.bind(binding)
            return
        if queue not in self._listeners:
            inbox = self._inbox(queue)
            self._listeners[queue] = Listener(
                queue, self._queues, Inbox(self._exchanges.spec(queue)) if inbox is None else inbox
            )
        self._listeners[queue].bind(binding)

    def queue_unbind(self, queue: str, exchange: str = "", routing_key: str = "", **_: Any) -> None:
        binding = self._binding(queue, exchange, routing_key)
        if binding.queue:
            self._exchanges.unbind(queue, binding.exchange, binding.pattern)
        elif queue in self._listeners:
            self._listeners[queue].unbind(binding)

    def queue_delete(
        self, queue: str, if_unused: bool = False, if_empty: bool = False, **_: Any
    ) -> int | None:
        if if_empty and self._size(queue):
            return None
        is_stored, removed = self._inbox(queue) is None, self._purge(queue)
        if listener := self._listeners.pop(queue, None):
            listener.close()
        replies_of(self._queues).delete(queue)
        if is_stored or self._exchanges.records_of(queue):
            self._exchanges.delete_queue(queue)
        self._exchanges.forget(queue)
        return removed

    def after_reply_message_received(self, queue: str) -> None:
        spec = self._exchanges.spec(queue)
        if queue in self._listeners and spec.temporary and not spec.private:
            self.queue_delete(queue)

    def list_bindings(self) -> Iterator[tuple[str, str, str]]:
        bindings = self._exchanges.bindings()
        return ((each.queue, each.exchange, each.pattern) for each in bindings if each.queue)

    def _binding(self, queue: str, exchange: str, routing_key: str) -> Binding:
        exchange = exchange or "amq.direct"
        kind = self._exchange_type(exchange)
        listens = is_listener(self._exchanges.spec(queue), exchange, kind)
        pattern = "" if kind == "fanout" else routing_key or ""
        return Binding(exchange, kind, pattern, "" if listens else queue)

    def _exchange_type(self, exchange: str) -> str:
        if exchange in self.state.exchanges:
            return str(self.state.exchanges[exchange]["type"])
        # Kombu does not declare RabbitMQ's built-in exchanges, nor any marked no_declare.
        known = (each.type for each in self._exchanges.bindings() if each.exchange == exchange)
        built_in = {"amq.topic": "topic", "amq.fanout": "fanout"}
        return next(known, built_in.get(exchange, "direct"))

    def _inbox(self, queue: str) -> Inbox | None:
        """Return a queue that lives in this process's memory."""
        listener = self._listeners.get(queue)
        return listener.inbox if listener else replies_of(self._queues).inbox(queue)

    def _size(self, queue: str) -> int:
        if (inbox := self._inbox(queue)) is not None:
            return len(inbox)
        return counts.size(self._queues, self._exchanges.spec(queue))

    def _purge(self, queue: str) -> int:
        if (inbox := self._inbox(queue)) is not None:
            return sum(1 for _ in iter(inbox.take, None))
        with visit(self._queues) as visitor:
            return visitor.purge(self._exchanges.spec(queue))

    # Publishing

    def basic_publish(self, message: Envelope, exchange: str, routing_key: str, **kw: Any) -> None:
        try:
            stored, events = self._resolve(message, exchange, routing_key, **kw)
            for each in stored:
                self._queues.send([each])
            for each in events:
                self._queues.client.publish(each)
        except AuthenticationFailed as error:
            # A worker retries its events and replies after a connection error at once, for ever.
            if is_transient(message) and not task_of(message):
                raise Refused(str(error)) from error
            raise

    def create_publish_batch(self, max_size: int) -> PublishBatch:
        return PublishBatch(self, self._resolve, self._queues, max_size)

    def _resolve(
        self, message: Envelope, exchange: str, routing_key: str, mandatory: bool = False, **_: Any
    ) -> tuple[list[Message], list[Message]]:
        self._inplace_augment_message(message, exchange, routing_key)
        stored, events = self._exchanges.resolve(message, exchange, routing_key or "", mandatory)
        if stored:
            self._stand_by()
        return stored, events

    def _stand_by(self) -> None:
        if not self._stands_by or self._transport._forked:
            self._stands_by = True
            stand_by(self._queues, self._transport)

    def _next_delivery_tag(self) -> str:
        # Kombu's own makes a UUID each time, for a tag that our consumers replace.
        return f"{self._tag_prefix}-{next(self._tags)}"

    # Consuming

    def basic_qos(
        self, prefetch_size: int = 0, prefetch_count: int = 0, apply_global: bool = False
    ) -> None:
        self.qos.prefetch_count = prefetch_count
        self._receivers.set_limit(prefetch_count)

    def basic_consume(
        self, queue: str, no_ack: bool, callback: Callable[[Any], Any], consumer_tag: str, **_: Any
    ) -> str:
        consumer_tag = consumer_tag or uuid()
        records, spec = self._exchanges.records_of(queue), self._exchanges.spec(queue)
        try:
            if records:
                self._queues.registry.keep(*records)
            if (inbox := self._inbox(queue)) is not None:
                inbox.doorbells.add(self._transport._doorbell)
                replies_of(self._queues).use(queue, consumers=1)
            if inbox is None or (records and not spec.private):
                in_one_go = bool(spec.max_priority) and not self._transport._is_worker
                self._receiver(no_ack).consume(spec, in_one_go=in_one_go)
        except Refused as error:
            raise as_connection_error(error) from error  # A worker outlives that, and tries again.
        self._by_tag[consumer_tag] = _Consumer(queue, no_ack, callback, records, inbox)
        self._transport._doorbell.ring()
        return consumer_tag

    def basic_cancel(self, consumer_tag: str) -> None:
        if (consumer := self._by_tag.pop(consumer_tag, None)) is None or self._transport._forked:
            return
        queue, spec = consumer.queue, self._exchanges.spec(consumer.queue)
        self._queues.registry.release(*consumer.records)
        replies_of(self._queues).use(queue, consumers=-1)
        if self._consumer_of(queue_channel(queue)):
            return
        for receiver in self._receivers.running():
            if receiver.cancel(queue) and spec.max_priority and not self._transport._is_worker:
                # As on AMQP, a blocking consumer is given what had arrived. Handed back, a
                # priority level's oldest messages would go behind its newest.
                while not receiver.error and (left := receiver.get(spec, fetch=False)):
                    consumer.callback(self._from_queue(receiver, left, consumer.no_ack))
        self.after_reply_message_received(queue)

    def basic_get(self, queue: str, no_ack: bool = False, **_: Any) -> Any:
        if (inbox := self._inbox(queue)) is not None:
            replies_of(self._queues).use(queue)
            return self._from_inbox(inbox, no_ack)
        receiver = self._receiver(no_ack)
        received = receiver.get(self._exchanges.spec(queue))
        return self._from_queue(receiver, received, no_ack) if received else None

    def basic_ack(self, delivery_tag: str, multiple: bool = False) -> None:
        tags = list(self._unacked) if multiple and delivery_tag in self._unacked else [delivery_tag]
        for tag in tags[: tags.index(delivery_tag) + 1]:
            match self._pop_unacked(tag):
                case Receiver() as receiver, Delivery() as delivery:
                    # Even after a failure, the note may be in time to spare a second run.
                    receiver.settle(delivery)
                    receiver.raise_if_failed()

    def basic_reject(self, delivery_tag: str, requeue: bool = False) -> None:
        match self._pop_unacked(delivery_tag):
            case Receiver() as receiver, Delivery() as delivery:
                receiver.reject(delivery, requeue)
            case Inbox() as inbox, dict() as envelope if requeue:
                envelope["properties"]["delivery_info"]["redelivered"] = True
                inbox.put(envelope)

    def basic_recover(self, requeue: bool = False) -> None:
        for tag in list(self._unacked):
            self.basic_reject(tag, requeue=True)

    def close(self) -> None:
        if not self.closed:
            self._receivers.close()
            for tag in [tag for tag, each in self._unacked.items() if isinstance(each[0], Inbox)]:
                self.basic_reject(tag, requeue=True)
            for tag in list(self._by_tag):
                self.basic_cancel(tag)
        super().close()

    def _retry(self, message: Any, tries: int) -> bool:
        """Have a worker's message delivered again after a pause, unless it has had its tries."""
        match self._unacked.get(message.delivery_tag):
            case Receiver() as receiver, Delivery() as delivery:
                if (failures := number(delivery.message, FAILURES) + 1) < tries:
                    del self._unacked[message.delivery_tag]
                    receiver.reject(delivery, requeue=True, delay=failures * timings.pause)
                    return True
        return False

    def _keep_failed(self, message: Any, error: str, traceback: str, attempts: int) -> None:
        """Make a dead letter of a task that has failed for good, whether it is acked or not."""
        if held := getattr(message, "_held", None):
            receiver, delivery = held
            details = {"error": error, "traceback": traceback[-_LONGEST_TRACEBACK:]}
            receiver.keep_failed(delivery, attempts=attempts, **details)

    def _next_event(self) -> Callable[[], Any] | None:
        """Return a call that passes on one message from a queue in memory."""
        consumers = list(self._by_tag.values())
        for offset in range(len(consumers)):
            consumer = consumers[(self._next_consumer + offset) % len(consumers)]
            if (inbox := consumer.inbox) and (message := self._from_inbox(inbox, consumer.no_ack)):
                self._next_consumer += offset + 1
                return functools.partial(consumer.callback, message)
            if (listener := self._listeners.get(consumer.queue)) and (error := listener.error):
                raise ConnectionFailed(str(error)) from error
        return None

    def _next_stored(self) -> Callable[[], Any] | None:
        """Return a call that passes on one message from a stored queue."""
        for receiver in self._receivers.running() if self._by_tag else ():
            if received := receiver.next():
                consumer = self._consumer_of(received[0].channel)
                assert consumer, "a queue's deliveries are parked when its last consumer goes"
                message = self._from_queue(receiver, received, consumer.no_ack)
                return functools.partial(consumer.callback, message)
        return None

    def _consumer_of(self, channel: str) -> _Consumer | None:
        return next((e for e in self._by_tag.values() if queue_channel(e.queue) == channel), None)

    def _receiver(self, no_ack: bool) -> Receiver:
        if not self._by_tag and any(each.error for each in self._receivers.running()):
            self._receivers.close()
            self._unacked.clear()
        self._stand_by()
        return self._receivers.get(acks=not no_ack, may_run_ahead=self._transport._may_run_ahead)

    def _from_queue(self, receiver: Receiver, received: Received, no_ack: bool) -> Any:
        message = self._message(received[1])
        if self._queues.settings.dead_letter_failures:
            message._held = receiver, received[0]
        if no_ack:
            receiver.settle(received[0])
        else:
            self._unacked[message.delivery_tag] = receiver, received[0]
        return message

    def _from_inbox(self, inbox: Inbox, no_ack: bool) -> Any:
        if (envelope := inbox.take()) is None:
            return None
        message = self._message(envelope)
        if not no_ack:
            self._unacked[message.delivery_tag] = inbox, envelope
        return message

    def _message(self, envelope: Envelope) -> Any:
        # The producer's tag would not tell apart two deliveries of one message.
        envelope["properties"]["delivery_tag"] = str(next(self._tags))
        return self.Message(envelope, channel=self)

    def _pop_unacked(self, delivery_tag: str) -> _Unacked | None:
        if self.closed and delivery_tag in self._unacked:
            raise ConnectionFailed("The channel is closed, and its messages have been returned")
        return self._unacked.pop(delivery_tag, None)
