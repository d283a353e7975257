"""A connection's declarations, and what publishing to an exchange sends."""

import logging
import warnings

from kombu.transport.virtual import UndeliverableWarning

from kubemq_celery_common import Refused
from kubemq_celery_common.messages import Message

from .._model import channels
from .._model import envelope as env
from .._model.records import Kind, Record, binding_record, priority_record, queue_record
from .._model.routing import Binding, QueueSpec, is_generated, is_mailbox, route
from .._store.queues import Queues

logger = logging.getLogger(__name__)


class Exchanges:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._registry = queues.registry
        self._specs: dict[str, QueueSpec] = {}
        self._bindings: dict[Binding, Record] = {}
        #: Names that were found to be of no private queue.
        self._stored: set[str] = set()

    def spec(self, queue: str) -> QueueSpec:
        return self._specs.get(queue) or QueueSpec(queue)

    def exists(self, queue: str) -> bool:
        """Whether any process has declared a queue, or messages wait on it."""
        if queue in self._specs:
            return True
        self._registry.catch_up()
        if self._registry.find("queue", queue) or self._registry.one("reply", queue):
            return True
        if any(binding.queue == queue for binding in self.bindings()):
            return True
        own = channels.queue_channel(queue)
        depth = self._queues.client.depths([own]).get(own)
        return not depth or depth.waiting > 0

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
        kinds: list[Kind] = ["queue", "priority", "renewal"]
        declared = [each for kind in kinds for each in self._registry.find(kind, queue)]
        declared += (e for c in channels.levels(queue) for e in self._registry.find("position", c))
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
            return self._for_queue(routing_key, envelope, body), []
        if is_mailbox(exchange):
            return [], [Message(channels.mailbox_channel(exchange), body, {env.TO: routing_key})]
        matched = self.match(exchange, routing_key)
        vital = mandatory or bool(env.task_of(envelope))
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
            [each for queue in queues for each in self._for_queue(queue, envelope, body)],
            [Message(channels.event_channel(exchange, pattern), body) for pattern in patterns],
        )

    def match(self, exchange: str, routing_key: str) -> list[Binding]:
        records = self._registry.find("binding", exchange)
        return route((Binding(exchange, *record.fields) for record in records), routing_key)

    def _for_queue(self, name: str, envelope: env.Envelope, body: bytes) -> list[Message]:
        """Return the message to store for a queue, unless it is a reply that nobody awaits."""
        queue = self.spec(name)
        # Celery declares the queues of its tasks, and most producers need never read the registry.
        if queue.private or not (
            name in self._specs or self._registry.has_offered(queue_record(name))
        ):
            if owner := self._owner_of(name):
                message = self._queues.new_message(queue._replace(temporary=True), envelope, body)
                message.channel = channels.replies_channel(channels.seat_of(owner))
                message.tags[env.TO] = name
                return [message]
            if self._is_late_reply(name, envelope):
                logger.info("Dropping a reply for %r, which no longer exists.", name)
                return []
        return [self._queues.new_message(queue, envelope, body)]

    def _owner_of(self, name: str) -> str:
        """Return the address of the process whose private queue this is, if it is one."""
        record = self._registry.one("reply", name)
        if not (record or name in self._stored or self._registry.find("queue", name)):
            self._registry.catch_up()  # It may have been declared a moment ago.
            if not ((record := self._registry.one("reply", name)) or is_generated(name)):
                self._stored.add(name)
        return str(record.fields[1]) if record else ""

    def _is_late_reply(self, name: str, envelope: env.Envelope) -> bool:
        properties = envelope["properties"]
        is_reply = properties.get("correlation_id") and not properties.get("reply_to")
        is_known = name in self._specs or self._registry.find("queue", name)
        return bool(is_reply and is_generated(name) and not (is_known or env.task_of(envelope)))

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
