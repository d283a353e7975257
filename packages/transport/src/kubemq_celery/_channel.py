"""Kombu's channel, which sends each operation to a stored queue or to a listener."""

import atexit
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

from ._consume.deliveries import Delivery
from ._consume.listener import Listener
from ._consume.receiver import Receiver
from ._model.envelope import Envelope, is_transient, task_of
from ._model.records import Record
from ._model.routing import Binding, QueueSpec, is_listener
from ._publish.batch import PublishBatch
from ._publish.exchanges import Exchanges
from ._store.queues import Queues
from ._upkeep.service import Upkeep


class _Consumer(NamedTuple):
    queue: str
    no_ack: bool
    callback: Callable[[Any], Any]
    #: Kept in the registry while it runs.
    records: list[Record]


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
        #: By delivery tag. What came from a listener has its envelope instead of a delivery.
        self._unacked: dict[str, Delivery | tuple[Listener, Envelope]] = {}
        self._receiving: Receiver | None = None
        self._upkeep: Upkeep | None = None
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
        temporary = bool(kwargs.get("auto_delete") or kwargs.get("exclusive"))
        arguments, durable = kwargs.get("arguments") or {}, bool(kwargs.get("durable"))
        self._exchanges.declare(QueueSpec.declared(queue, arguments, durable, temporary))
        return queue_declare_ok_t(queue, 0, 0)

    def queue_bind(self, queue: str, exchange: str = "", routing_key: str = "", **_: Any) -> None:
        binding = self._binding(queue, exchange, routing_key)
        if binding.queue:
            self._exchanges.bind(binding)
            return
        if queue not in self._listeners:
            self._listeners[queue] = Listener(queue, self._queues, self._transport._doorbell.ring)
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
        if listener := self._listeners.pop(queue, None):
            listener.close()
            self._exchanges.forget(queue)
            return len(listener.inbox)
        removed = self._purge(queue)
        self._exchanges.delete_queue(queue)
        return removed

    def after_reply_message_received(self, queue: str) -> None:
        if queue in self._listeners and self._exchanges.spec(queue).temporary:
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

    def _size(self, queue: str) -> int:
        if queue in self._listeners:
            return len(self._listeners[queue].inbox)
        return self._queues.size(self._exchanges.spec(queue))

    def _purge(self, queue: str) -> int:
        if queue not in self._listeners:
            return self._queues.purge(self._exchanges.spec(queue))
        size = self._size(queue)
        self._listeners[queue].inbox.clear()
        return size

    # Publishing

    def basic_publish(self, message: Envelope, exchange: str, routing_key: str, **kw: Any) -> None:
        try:
            stored, events = self._resolve(message, exchange, routing_key, **kw)
            for each in stored:
                self._queues.client.send(each)
            for each in events:
                self._queues.client.publish(each)
        except AuthenticationFailed as error:
            # A worker retries its events and replies after a connection error at once, for ever.
            if is_transient(message) and not task_of(message):
                raise Refused(str(error)) from error
            raise

    def create_publish_batch(self, max_size: int) -> PublishBatch:
        return PublishBatch(self, self._resolve, self._queues.client, max_size)

    def _resolve(
        self, message: Envelope, exchange: str, routing_key: str, mandatory: bool = False, **_: Any
    ) -> tuple[list[Message], list[Message]]:
        self._inplace_augment_message(message, exchange, routing_key)
        return self._exchanges.resolve(message, exchange, routing_key or "", mandatory)

    def _next_delivery_tag(self) -> str:
        # Kombu's own makes a UUID each time, for a tag that our consumers replace.
        return f"{self._tag_prefix}-{next(self._tags)}"

    # Consuming

    def basic_qos(
        self, prefetch_size: int = 0, prefetch_count: int = 0, apply_global: bool = False
    ) -> None:
        self.qos.prefetch_count = prefetch_count
        if self._receiving:
            self._receiving.deliveries.set_limit(prefetch_count)

    def basic_consume(
        self, queue: str, no_ack: bool, callback: Callable[[Any], Any], consumer_tag: str, **_: Any
    ) -> str:
        consumer_tag = consumer_tag or uuid()
        records = self._exchanges.records_of(queue)
        try:
            for record in records:
                self._queues.registry.keep(record)
            if queue not in self._listeners or records:
                spec = self._exchanges.spec(queue)
                self._receiver(spec, no_ack).consume(spec, acks=not no_ack)
        except Refused as error:
            raise as_connection_error(error) from error  # A worker outlives that, and tries again.
        self._by_tag[consumer_tag] = _Consumer(queue, no_ack, callback, records)
        self._transport._doorbell.ring()
        return consumer_tag

    def basic_cancel(self, consumer_tag: str) -> None:
        if (consumer := self._by_tag.pop(consumer_tag, None)) is None:
            return
        for record in consumer.records:
            self._queues.registry.release(record)
        if self._consumer_of(consumer.queue) or self._transport._forked:
            return
        if receiver := self._receiving:
            receiver.cancel(consumer.queue)
            # As on AMQP, a blocking consumer is given what had arrived. Handed back, a priority
            # level's oldest messages would go behind its newest.
            if self._exchanges.spec(consumer.queue).max_priority and not self._transport._hub:
                while not receiver.error and (
                    left := receiver.deliveries.next_parked(consumer.queue)
                ):
                    consumer.callback(self._from_queue(left, consumer.no_ack))
        self.after_reply_message_received(consumer.queue)

    def basic_get(self, queue: str, no_ack: bool = False, **_: Any) -> Any:
        if listener := self._listeners.get(queue):
            return self._from_listener(listener, no_ack) if listener.inbox else None
        spec = self._exchanges.spec(queue)
        delivery = self._receiver(spec, no_ack=True).get(spec, acks=not no_ack)
        return self._from_queue(delivery, no_ack) if delivery else None

    def basic_ack(self, delivery_tag: str, multiple: bool = False) -> None:
        tags = list(self._unacked) if multiple and delivery_tag in self._unacked else [delivery_tag]
        for tag in tags[: tags.index(delivery_tag) + 1]:
            unacked = self._pop_unacked(tag)
            if isinstance(unacked, Delivery) and self._receiving:
                self._receiving.ack(unacked)

    def basic_reject(self, delivery_tag: str, requeue: bool = False) -> None:
        unacked = self._pop_unacked(delivery_tag)
        if isinstance(unacked, Delivery):
            if self._receiving:
                self._receiving.reject(unacked, requeue)
        elif unacked and requeue:
            listener, envelope = unacked
            envelope["properties"]["delivery_info"]["redelivered"] = True
            listener.inbox.append(envelope)
            self._transport._doorbell.ring()

    def basic_recover(self, requeue: bool = False) -> None:
        for tag in list(self._unacked):
            self.basic_reject(tag, requeue=True)

    def close(self) -> None:
        if not self.closed:
            self._stop_receiving()
            for tag in list(self._by_tag):
                self.basic_cancel(tag)
        super().close()

    def _next_event(self) -> Callable[[], Any] | None:
        """Return a call that passes on one message from a listener."""
        consumers = list(self._by_tag.values())
        for offset in range(len(consumers)):
            consumer = consumers[(self._next_consumer + offset) % len(consumers)]
            if listener := self._listeners.get(consumer.queue):
                if listener.inbox:
                    self._next_consumer += offset + 1
                    message = self._from_listener(listener, consumer.no_ack)
                    return functools.partial(consumer.callback, message)
                if error := listener.error:
                    raise ConnectionFailed(str(error)) from error
        return None

    def _next_stored(self) -> Callable[[], Any] | None:
        """Return a call that passes on one message from a stored queue."""
        if self._by_tag and self._receiving and (delivery := self._receiving.next_delivery()):
            consumer = self._consumer_of(delivery.queue.name)
            assert consumer, "a queue's deliveries leave the inbox with its last consumer"
            return functools.partial(consumer.callback, self._from_queue(delivery, consumer.no_ack))
        return None

    def _consumer_of(self, queue: str) -> _Consumer | None:
        return next((each for each in self._by_tag.values() if each.queue == queue), None)

    def _receiver(self, queue: QueueSpec, no_ack: bool) -> Receiver:
        if self._receiving and self._receiving.error and not self._by_tag:
            self._stop_receiving()
            self._unacked.clear()
        if self._receiving is None:
            ring = self._transport._doorbell.ring
            self._receiving = Receiver(self._queues, self.qos.prefetch_count, ring)
            atexit.register(self._stop_receiving)
        if not (self._upkeep or (no_ack and queue.temporary)):
            self._upkeep = Upkeep(self._queues, self._receiving)
            self._upkeep.start(self._receiving.fail)
        return self._receiving

    def _stop_receiving(self) -> None:
        receiver, upkeep = self._receiving, self._upkeep
        self._receiving = self._upkeep = None
        atexit.unregister(self._stop_receiving)
        try:
            if upkeep:
                upkeep.stop()
        finally:
            if receiver:
                receiver.close()

    def _from_queue(self, delivery: Delivery, no_ack: bool) -> Any:
        message = self._message(delivery.envelope)
        if not no_ack:
            self._unacked[message.delivery_tag] = delivery
        elif self._receiving:
            self._receiving.deliveries.settle(delivery)
        return message

    def _from_listener(self, listener: Listener, no_ack: bool) -> Any:
        envelope = listener.inbox.popleft()
        message = self._message(envelope)
        if not no_ack:
            self._unacked[message.delivery_tag] = (listener, envelope)
        return message

    def _message(self, envelope: Envelope) -> Any:
        # The producer's tag would not tell apart two deliveries of one message.
        envelope["properties"]["delivery_tag"] = str(next(self._tags))
        return self.Message(envelope, channel=self)

    def _pop_unacked(self, delivery_tag: str) -> Delivery | tuple[Listener, Envelope] | None:
        if self.closed and delivery_tag in self._unacked:
            raise ConnectionFailed("The channel is closed, and its messages have been returned")
        return self._unacked.pop(delivery_tag, None)
