"""Publishing many messages in few calls, behind Kombu's ``Producer.batch()``."""

from collections.abc import Callable
from typing import Any

from kubemq_celery_common.messages import Message

from .._model.envelope import Envelope
from .._store.queues import Queues

#: Returns the messages to store and the events to publish.
Resolve = Callable[..., tuple[list[Message], list[Message]]]


class PublishBatch:
    def __init__(self, channel: Any, resolve: Resolve, server: Queues, max_size: int) -> None:
        #: Kombu checks that a batch belongs to the producer's channel.
        self.channel = channel
        self._resolve = resolve
        self._server, self._max_size = server, max_size
        self._stored: list[Message] = []
        self._events: list[Message] = []
        self._error: Exception | None = None

    def publish(self, message: Envelope, exchange: str, routing_key: str, **kwargs: Any) -> None:
        stored, events = self._resolve(message, exchange, routing_key, **kwargs)
        self._stored += stored
        self._events += events
        if len(self._stored) + len(self._events) >= self._max_size:
            self.flush()

    def flush(self) -> None:
        # Kombu retries the one publish that set off a failed flush, and that must not pass for
        # the whole batch having been sent.
        if self._error:
            raise self._error
        stored, events = self._stored, self._events
        self.discard()
        try:
            self._server.send(stored)
            for event in events:
                self._server.client.publish(event)
        except Exception as error:
            self._error = error
            raise

    def discard(self) -> None:
        self._stored, self._events = [], []

    close = discard
