"""The gRPC client: safe across threads and fork, bounded in time, and loud about refusals."""

import bisect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from . import _wire, events
from ._link import Link, Stream, link_to
from .downstream import Downstream
from .errors import ConnectionFailed, KubeMQError, Refused
from .messages import Depth, Limits, Message, ServerInfo
from .settings import Settings

#: A deadline allows for sending at this many bytes a second.
_SLOWEST_UPLOAD = 2 * 2**20
_BATCH_BYTES = 2 * 2**20
#: A batch of one message of up to this size is given up after this many seconds.
_REPEATABLE_BYTES, _UNANSWERED = 64 * 2**10, 0.5
#: Limits beyond a year make no difference to us.
_LONGEST_LIMIT = 365 * 86400
#: QueuesInfo trims these characters from both ends of each name, meaning to cut a prefix.
_TRIMMED = "_QUES."


class Client:
    """Talks to one server. It is cheap to make and needs no closing.

    Clients with equal connection settings share one connection per process, opened on first
    use. Every method raises a `KubeMQError` when it fails.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings.for_connection()

    def ping(self, timeout: float | None = None) -> ServerInfo:
        link = link_to(self.settings)
        reply = link.call(link.stub.Ping, pb.Empty(), timeout or self.settings.connection_timeout)
        return ServerInfo(reply.Host, reply.Version, reply.ServerStartTime)

    def send(self, message: Message) -> None:
        """Store a message on a queue channel, and return once the server has confirmed it."""
        link = link_to(self.settings)
        request = _wire.encode(message, link.queues_id)
        result = link.call(link.stub.SendQueueMessage, request, self._deadline(len(message.body)))
        if result.IsError:
            raise _wire.reply_error(f"store a message on {message.channel!r}", result.Error)

    def send_batch(self, messages: Iterable[Message]) -> None:
        """Store messages in order. If this raises, some of them may have been stored.

        The community server now and then stores a batch and never answers, which it does not do
        for a single send. Prefer `send` where a timeout would cost more than the extra calls.
        """
        for batch in _split(messages, min(_BATCH_BYTES, self.settings.max_send_size // 2)):
            if len(batch) == 1:
                self.send(batch[0])
                continue
            link = link_to(self.settings)
            request, timeout = _batch_request(link, batch), self._deadline(_BATCH_BYTES)
            _check_batch(batch, link.call(link.stub.SendQueueMessagesBatch, request, timeout))

    def send_repeatable(self, message: Message) -> None:
        """Like `send`, for a message that does no harm if a second copy is stored later.

        For `send`, the server opens an internal connection for each channel, which costs more
        than the channel itself. Batches share connections, but may go unanswered.
        """
        if len(message.body) <= _REPEATABLE_BYTES:
            link = link_to(self.settings)
            request = _batch_request(link, [message])
            if reply := link.attempt(link.stub.SendQueueMessagesBatch, request, _UNANSWERED):
                _check_batch([message], reply)
                return
        self.send(message)

    def peek(self, channel: str, count: int = 1, wait: int = 1) -> list[Message]:
        """Return the oldest `count` messages and leave them. With fewer, it takes all of `wait`.

        The server serves one peek at a time on a channel.
        """
        link = link_to(self.settings)
        request = _peek_request(link, channel, count, wait)
        timeout = wait + self.settings.connection_timeout
        return _peeked(channel, link.call(link.stub.ReceiveQueueMessages, request, timeout))

    def glance(self, channel: str, count: int, seconds: float) -> list[Message]:
        """Peek at `count` messages, but give up with none after `seconds`, which is under 1.

        The server's own shortest wait is a second, so the call's deadline does the timing.
        """
        link = link_to(self.settings)
        request = _peek_request(link, channel, count, 1)
        reply = link.attempt(link.stub.ReceiveQueueMessages, request, seconds)
        messages = [] if reply is None else _peeked(channel, reply)
        return messages if len(messages) == count else []

    def take(self, channel: str, count: int = 1) -> list[Message]:
        """Remove and return the oldest `count` messages. With fewer, this takes a second.

        Unlike a Get, it takes its turn among the channel's peeks, so it hides nothing from
        them. If it fails, the messages may be gone.
        """
        link = link_to(self.settings)
        request = _peek_request(link, channel, count, 1)
        request.IsPeak = False
        timeout = 1 + self.settings.connection_timeout
        return _peeked(channel, link.call(link.stub.ReceiveQueueMessages, request, timeout))

    def watch(self, channel: str, wait: int) -> "Watch":
        """Start waiting, for about `wait` seconds, until a channel has a message."""
        return Watch(link_to(self.settings), channel, wait)

    def downstream(self) -> Downstream:
        return Downstream(link_to(self.settings))

    def publish(self, message: Message, *, store: bool = False) -> None:
        """Send an event. Nothing confirms that it was received or stored."""
        events.publish(link_to(self.settings), message, store)

    def subscribe(
        self,
        channel: str,
        on_event: Callable[[Message], None],
        on_error: Callable[[KubeMQError], None] = lambda error: None,
        *,
        group: str = "",
        store: bool = False,
    ) -> events.Subscription:
        return events.Subscription(
            link_to(self.settings), channel, on_event, on_error, group, store
        )

    def depths(self, channels: Sequence[str]) -> dict[str, Depth]:
        """Return the depth of each channel that the server can report on beyond doubt.

        The server scans all of its channels to answer, so ask sparingly.
        """
        link = link_to(self.settings)
        if link.lacks_queues_info:
            return {}
        names = {name for channel in channels for name in (channel, channel.strip(_TRIMMED))}
        request = _wire.QueuesInfoRequest(names=";".join(filter(None, names)))
        try:
            reply = link.call(link.queues_info, request, self.settings.connection_timeout)
        except _wire.Unsupported:
            link.lacks_queues_info = True
            return {}
        reported: dict[str, list[Depth]] = {}
        for queue in reply.info.queues:
            reported.setdefault(queue.name, []).append(Depth(queue.waiting, queue.last_sequence))
        depths = {}
        for channel in channels:
            name = channel if channel in reported else channel.strip(_TRIMMED)
            found = reported.get(name, [Depth(0, 0)])
            if name and len(found) == 1:
                depths[channel] = found[0]
        return depths

    def limits(self) -> Limits:
        """Find the server's limits without storing anything."""
        link = link_to(self.settings)
        if link.limits is None:
            # Each probe also breaks a rule that the server checks later, so it is always
            # refused, and the error tells whether the value itself passed.
            link.limits = Limits(
                delay=self._highest(link, "DelaySeconds", "Error 135"),
                expiration=self._highest(link, "ExpirationSeconds", "Error 133"),
            )
        return link.limits

    def _highest(self, link: Link, policy_field: str, error: str) -> int:
        def too_high(value: int) -> bool:
            probe = _wire.encode(Message("kombu.probe", b"probe"), link.queues_id)
            probe.Policy.MaxReceiveQueue = "not a name"
            setattr(probe.Policy, policy_field, value)
            result = link.call(link.stub.SendQueueMessage, probe, self.settings.connection_timeout)
            if isinstance(failure := _wire.reply_error("answer", result.Error), ConnectionFailed):
                raise failure
            return error in result.Error

        default = 43200
        if not too_high(default) and too_high(default + 1):
            return default
        return bisect.bisect_left(range(1, _LONGEST_LIMIT + 1), True, key=too_high)

    def _deadline(self, size: int) -> float:
        limit = self.settings.max_send_size
        if size > limit:
            raise Refused(f"A message of {size} bytes is larger than max_send_size ({limit})")
        return self.settings.connection_timeout + size / _SLOWEST_UPLOAD


class Watch:
    """A peek that waits for a message. It holds nothing, and any thread may close it."""

    def __init__(self, link: Link, channel: str, wait: int) -> None:
        self._channel = channel
        # The server's wait starts only after other clients' peeks on the channel have ended.
        # They are watching meanwhile, so running out of time just means "nothing yet".
        call = link.stub.ReceiveQueueMessages.future(
            _peek_request(link, channel, 1, wait), timeout=wait + 1, metadata=link.metadata
        )
        self._stream = Stream(link, call)
        self._done = done = threading.Event()
        call.add_done_callback(lambda call: done.set())

    def result(self) -> Message | None:
        """Wait for the channel's oldest message."""
        self._done.wait()
        try:
            messages = _peeked(self._channel, self._stream.call.result())
        except (grpc.RpcError, grpc.FutureCancelledError) as error:
            timed_out = self._stream.call.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            if timed_out or self._stream.closed:
                return None
            raise self._stream.failure(error) from None
        finally:
            self._stream.link.forget(self._stream)
        return messages[0] if messages else None

    def close(self) -> None:
        self._stream.close()


def _batch_request(link: Link, batch: Iterable[Message]) -> Any:
    return pb.QueueMessagesBatchRequest(
        Messages=[_wire.encode(message, link.queues_id) for message in batch]
    )


def _check_batch(batch: Iterable[Message], reply: Any) -> None:
    # The reply's HaveErrors stays false when a message fails validation.
    for message, result in zip(batch, reply.Results, strict=True):
        if result.IsError:
            raise _wire.reply_error(f"store a message on {message.channel!r}", result.Error)
        if not result.SentAt:
            # If its internal connection closes halfway, the server skips the rest with no error.
            raise ConnectionFailed(f"KubeMQ did not confirm a message on {message.channel!r}")


def _peek_request(link: Link, channel: str, count: int, wait: int) -> Any:
    return pb.ReceiveQueueMessagesRequest(
        ClientID=link.queues_id,
        Channel=channel,
        MaxNumberOfMessages=count,
        WaitTimeSeconds=wait,
        IsPeak=True,
    )


def _peeked(channel: str, reply: Any) -> list[Message]:
    if reply.IsError:
        raise _wire.reply_error(f"read from {channel!r}", reply.Error)
    return [_wire.decode(message) for message in reply.Messages]


def _split(messages: Iterable[Message], limit: int) -> Iterator[list[Message]]:
    batch: list[Message] = []
    size = 0
    for message in messages:
        if batch and size + len(message.body) > limit:
            yield batch
            batch, size = [], 0
        batch.append(message)
        size += len(message.body)
    if batch:
        yield batch
