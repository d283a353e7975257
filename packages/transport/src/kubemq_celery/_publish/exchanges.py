"""A connection's declarations, and what publishing to an exchange sends."""

import warnings

from kombu.transport.virtual import UndeliverableWarning

from kubemq_celery_common import Refused
from kubemq_celery_common.messages import Message

from .._model import channels
from .._model import envelope as env
from .._model.records import Record, binding_record, priority_record, queue_record
from .._model.routing import Binding, QueueSpec, is_mailbox, route
from .._store.queues import Queues


class Exchanges:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._registry = queues.registry
        self._specs: dict[str, QueueSpec] = {}
        self._bindings: dict[Binding, Record] = {}

    def spec(self, queue: str) -> QueueSpec:
        return self._specs.get(queue) or QueueSpec(queue)

    def exists(self, queue: str) -> bool:
        return queue in self._specs or self._queues.exists(queue)

    def declare(self, queue: QueueSpec) -> None:
        self._specs[queue.name] = queue
        if not queue.temporary:
            self._registry.offer(queue_record(queue.name))
        if queue.max_priority:
            self._registry.offer(priority_record(queue))

    def bind(self, binding: Binding) -> None:
        record = binding_record(binding, lasting=not self.spec(binding.queue).temporary)
        self._registry.offer(record)
        self._bindings[binding] = record

    def records_of(self, queue: str) -> list[Record]:
        """Return what producers must know in order to reach a queue."""
        spec = self.spec(queue)
        records = [record for binding, record in self._bindings.items() if binding.queue == queue]
        return [*records, priority_record(spec)] if spec.max_priority else records

    def unbind(self, queue: str, exchange: str, pattern: str) -> None:
        self._registry.catch_up()
        for record in self._registry.find("binding", exchange):
            binding = Binding(exchange, *record.fields)
            if binding.queue == queue and (binding.pattern == pattern or binding.type == "fanout"):
                self._remove(record)

    def delete_queue(self, queue: str) -> None:
        self._registry.catch_up()
        bindings = [each for each in self._registry.all("binding") if each.fields[-1] == queue]
        declared = [*self._registry.find("queue", queue), *self._registry.find("priority", queue)]
        for record in (*bindings, *declared):
            self._remove(record)
        self.forget(queue)

    def delete_exchange(self, exchange: str) -> None:
        self._registry.catch_up()
        for record in self._registry.find("binding", exchange):
            self._remove(record)

    def forget(self, queue: str) -> None:
        self._specs.pop(queue, None)

    def bindings(self) -> list[Binding]:
        return [Binding(each.subject, *each.fields) for each in self._registry.all("binding")]

    def resolve(
        self, envelope: env.Envelope, exchange: str, routing_key: str, mandatory: bool
    ) -> tuple[list[Message], list[Message]]:
        """Return the messages to store and the events to publish."""
        body = env.dump(envelope)
        if not exchange:
            return [self._queues.new_message(self.spec(routing_key), envelope, body)], []
        if is_mailbox(exchange):
            return [], [Message(channels.mailbox_channel(exchange, routing_key), body)]
        matched = self.match(exchange, routing_key)
        vital = mandatory or bool(env.task_of(envelope, own=True))
        # Monitoring events are transient, and usually have no listener.
        if not matched and (vital or not env.is_transient(envelope)):
            # The binding may be a moment old, or ours and lost with the server's data.
            self._registry.catch_up()
            own = (binding for binding in self._bindings if binding.exchange == exchange)
            matched = self.match(exchange, routing_key) or route(own, routing_key)
            if not matched:
                self._unroutable(Message("", body), exchange, routing_key, vital)
        queues = dict.fromkeys(binding.queue for binding in matched if binding.queue)
        patterns = dict.fromkeys(binding.pattern for binding in matched if not binding.queue)
        return (
            [self._queues.new_message(self.spec(queue), envelope, body) for queue in queues],
            [Message(channels.event_channel(exchange, pattern), body) for pattern in patterns],
        )

    def match(self, exchange: str, routing_key: str) -> list[Binding]:
        records = self._registry.find("binding", exchange)
        return route((Binding(exchange, *record.fields) for record in records), routing_key)

    def _unroutable(self, message: Message, exchange: str, routing_key: str, vital: bool) -> None:
        text = f"No queue is bound to exchange {exchange!r} for routing key {routing_key!r}"
        if self._queues.dead_letter(exchange, message, "unroutable"):
            text += "; the message went to the dead-letter queue"
        elif vital:
            raise Refused(text)
        warnings.warn(text, UndeliverableWarning, stacklevel=2)

    def _remove(self, record: Record) -> None:
        self._registry.remove(record)
        self._bindings = {key: each for key, each in self._bindings.items() if each != record}
