"""Queues that live in this process and are fed by events: control, monitoring and broadcasts."""

import functools
import logging

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.events import Subscription
from kubemq_celery_common.messages import Message

from .._model import channels
from .._model import envelope as env
from .._model.records import binding_record
from .._model.routing import Binding, is_mailbox, matches
from .._store.queues import Queues
from .inbox import Inbox

logger = logging.getLogger(__name__)


class Listener:
    """Subscription threads put to `inbox`; all else belongs to the connection's thread."""

    def __init__(self, queue: str, queues: Queues, inbox: Inbox) -> None:
        self._queue, self._queues, self.inbox = queue, queues, inbox
        self._subscriptions: dict[Binding, Subscription] = {}

    @property
    def error(self) -> KubeMQError | None:
        return next((each.error for each in self._subscriptions.values() if each.error), None)

    def bind(self, binding: Binding) -> None:
        if binding in self._subscriptions and not self._subscriptions[binding].error:
            return
        self.unbind(binding)
        mailbox = is_mailbox(binding.exchange)
        self._subscriptions[binding] = self._queues.client.subscribe(
            channels.mailbox_channel(binding.exchange)
            if mailbox
            else channels.event_channel(binding.exchange, binding.pattern),
            functools.partial(self._receive, binding),
            lambda error: self.inbox.ring(),
            # Consumers of one topic queue share its messages. A broadcast reaches them all.
            group=channels.queue_channel(self._queue) if binding.type == "topic" else "",
        )
        if not mailbox:
            self._queues.registry.keep(binding_record(binding))

    def unbind(self, binding: Binding) -> None:
        if subscription := self._subscriptions.pop(binding, None):
            subscription.close()
            # Other listeners may rely on the same record, so it is left to lapse.
            self._queues.registry.release(binding_record(binding))

    def close(self) -> None:
        for binding in list(self._subscriptions):
            self.unbind(binding)

    def _receive(self, binding: Binding, event: Message) -> None:
        if event.tags.get(env.TO, binding.pattern) != binding.pattern:
            return  # It is a reply to another process.
        if (envelope := env.load(event.body)) is None:
            logger.warning("Ignoring a foreign event on %r: %r", event.channel, event.body[:200])
            return
        # A message comes once for each pattern that it matches. Keep the first pattern's copy.
        key = str(envelope["properties"]["delivery_info"].get("routing_key"))
        for other in list(self._subscriptions):
            if other.exchange == binding.exchange and other < binding and matches(other, key):
                return
        self.inbox.put(envelope)
