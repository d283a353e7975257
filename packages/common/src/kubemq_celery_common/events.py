"""Publishing and subscribing, on Events and on Events Store."""

import queue
import re
import secrets
import threading
import time
import zlib
from collections.abc import Callable

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from . import _wire
from ._link import Link, Stream
from ._wire import pack, unpack
from .errors import ConnectionFailed, KubeMQError, Refused, as_connection_error
from .messages import Message
from .names import client_id
from .settings import Settings
from .signals import uninterrupted
from .threads import Background

__all__ = [
    "Publisher",
    "Subscription",
    "is_in_use",
    "is_over_limit",
    "pack",
    "store_client_id",
    "unpack",
]

_PROBE = "kubemq-celery-probe"
#: The server deals a group's events out at random. A second member gets none of this many only once
#: in 2**32 times.
_DEALT = 32


def store_client_id(settings: Settings, number: int | None = None) -> str:
    """Return a client ID for Events Store: a new one, or the same for the same `number`."""
    prefix = re.sub(r"[^a-zA-Z0-9_-]", "-", settings.client_id_prefix)  # The store allows no more.
    if number is None:
        return client_id(prefix, "pubsub", secrets.randbits(32))
    return client_id(prefix, "pubsub", zlib.crc32(settings.on_server(str(number)).encode()))


def is_in_use(refusal: Refused) -> bool:
    """Whether Events Store refused a subscription because its client ID is connected."""
    return any(sign in str(refusal) for sign in _wire.ID_IN_USE)


def is_over_limit(refusal: Refused) -> bool:
    """Whether Events Store refused a new client ID. One that it knows may still subscribe."""
    return "too many subscriptions" in str(refusal)


def _event(link: Link, message: Message, store: bool = False) -> pb.Event:
    return pb.Event(
        EventID=message.id,
        ClientID=link.pubsub_id,
        Channel=link.settings.on_server(message.channel),
        Metadata=message.metadata,
        Body=message.body,
        Tags=message.tags,
        Store=store,
    )


def publish(link: Link, message: Message, store: bool = False) -> None:
    event = _event(link, message, store)
    started = time.monotonic()
    result = link.call(link.stub.SendEvent, event, link.settings.connection_timeout)
    link.time_round_trip(started)
    if not result.Sent:
        raise _wire.reply_error(f"publish to {event.Channel!r}", result.Error)


def has_subscriber(link: Link, channel: str, group: str) -> bool:
    """Join a group and publish to it. If every event comes to us, it has no other member."""
    token, back = secrets.token_hex(8), queue.SimpleQueue[Message]()
    subscription = Subscription(link, channel, back.put, lambda error: None, group)
    try:
        subscription.catch_up()
        for _ in range(_DEALT):
            publish(link, Message(channel, b"", metadata="{}", id=token))
            while back.get(timeout=0.5 + 10 * link.round_trip).id != token:
                pass
    except queue.Empty:
        return True
    finally:
        subscription.close()
    return False


def evict(link: Link, client: str) -> bool:
    """Connect to the store as `client`, which replaces a dead one and is refused for a live one.

    The subscription names no start, so it is then refused too, and leaves nothing behind.
    """
    request = pb.Subscribe(
        SubscribeTypeData=pb.Subscribe.EventsStore,
        ClientID=client,
        Channel=link.settings.on_server("kombu.probe"),
    )
    timeout = link.settings.connection_timeout
    try:
        next(link.stub.SubscribeToEvents(request, timeout, link.metadata), None)
    except grpc.RpcError as error:
        text = error.details() or ""
        if "Error 111" in text or "already registered" in text:
            return "Error 111" in text
        raise link.translate(error) from None
    raise Refused(f"KubeMQ does not tell whether the client {client!r} is connected")


class Publisher:
    """Publishes events in order, from any thread, and never waits for the server."""

    @uninterrupted()
    def __init__(self, link: Link, on_error: Callable[[KubeMQError], None]) -> None:
        self._link, self._on_error = link, on_error
        self._outbox: queue.SimpleQueue[pb.Event | None] = queue.SimpleQueue()
        events = iter(self._outbox.get, None)
        self._stream = Stream(link, link.stub.SendEventsStream(events, metadata=link.metadata))
        self._ended = threading.Event()
        self._thread = Background("publisher", self._read_refusals, self._end)
        self._thread.start()

    def publish(self, message: Message) -> None:
        if not self._ended.is_set():
            self._outbox.put(_event(self._link, message))

    def close(self, patience: float = 0) -> None:
        """End it, after waiting that long at most for the server to get what was published."""
        self._stream.closed = True
        self._outbox.put(None)
        self._ended.wait(patience)
        self._stream.close()
        self._thread.stop()

    def _read_refusals(self) -> None:
        try:
            for result in self._stream.call:
                if not result.Sent:
                    raise _wire.reply_error("publish an event", result.Error)
        except grpc.RpcError as error:
            raise self._stream.failure(error) from None
        raise self._stream.failure(StopIteration())

    def _end(self, error: Exception) -> None:
        self._ended.set()
        self._outbox.put(None)
        failure = error if isinstance(error, KubeMQError) else as_connection_error(error)
        self._stream.close(failure)
        if not self._stream.closed:
            self._on_error(failure)


class Subscription:
    """Calls back, on a thread of its own, with each event of a channel.

    `on_error` is called once if it ends other than by `close`, as it does if `on_event` raises.
    Callbacks must be quick: the server drops the events of a subscriber that falls behind.
    """

    @uninterrupted()
    def __init__(
        self,
        link: Link,
        channel: str,
        on_event: Callable[[Message], None],
        on_error: Callable[[KubeMQError], None],
        group: str,
        start: int | None = None,
        client: str = "",
    ) -> None:
        self._link, self._channel, self._store = link, channel, start is not None
        self._on_event, self._on_error = on_event, on_error
        self._probes: dict[str, threading.Event] = {}
        self.error: KubeMQError | None = None
        #: On Events Store, the number of the last event that was passed on.
        self.sequence = 0
        #: The number of the first, as the server may not start where it was asked to.
        self.began = 0
        self._start = start or 0
        request = pb.Subscribe(
            SubscribeTypeData=pb.Subscribe.Events,
            ClientID=link.pubsub_id,
            Channel=link.settings.on_server(channel),
            Group=group,
        )
        if start is not None:
            request.ClientID = client or store_client_id(link.settings)
            request.SubscribeTypeData = pb.Subscribe.EventsStore
            request.EventsStoreTypeData = (
                pb.Subscribe.StartAtSequence if start > 1 else pb.Subscribe.StartFromFirst
            )
            request.EventsStoreTypeValue = start
        self._stream = Stream(
            link, link.stub.SubscribeToEvents(request, metadata=link.metadata), request.Channel
        )
        self._thread = Background("events", self._read, self._end)
        self._thread.start()

    def catch_up(self) -> None:
        """Return once every event published before this call has been passed on.

        The server gives no sign that a subscription has begun or has reached the end of a
        store, so we publish a probe until we see it come back.
        """
        token = secrets.token_hex(8)
        seen = self._probes[token] = threading.Event()
        pause = 0.25 if self._store else 0.005
        reached, deadline = -1, 0.0
        try:
            while not (seen.is_set() or self.error):
                if self.sequence != reached:  # A long replay is no fault.
                    reached = self.sequence
                    deadline = time.monotonic() + self._link.settings.connection_timeout
                if time.monotonic() > deadline:
                    raise ConnectionFailed(f"KubeMQ delivers no events on {self._channel!r}")
                probe = Message(self._channel, b"", metadata=_PROBE, id=token)
                publish(self._link, probe, self._store)
                seen.wait(pause)
                pause = min(pause * 2, 1.0)
        finally:
            del self._probes[token]
        if self.error:
            raise self.error

    def close(self) -> None:
        """End it, and wait for a callback that is running."""
        self._stream.close()
        self._thread.stop()

    def _read(self) -> None:
        try:
            for event in self._stream.call:
                if self.sequence and event.Sequence <= self.sequence:
                    continue
                if self.sequence and event.Sequence > max(self.sequence + 1, self._start):
                    raise ConnectionFailed(f"KubeMQ left out events of {self._channel!r}")
                self.began = self.began or event.Sequence
                if event.Metadata != _PROBE:
                    self._on_event(_wire.decode_event(event, self._channel))
                self.sequence = event.Sequence
                if event.Metadata == _PROBE and (seen := self._probes.get(event.EventID)):
                    seen.set()
        except grpc.RpcError as error:
            raise self._stream.failure(error) from None
        raise self._stream.failure(StopIteration())

    def _end(self, error: Exception) -> None:
        self.error = error if isinstance(error, KubeMQError) else as_connection_error(error)
        self._stream.close(self.error)
        for seen in list(self._probes.values()):
            seen.set()
        if not self._stream.closed:
            self._on_error(self.error)
