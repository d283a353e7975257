"""The gRPC client: safe across threads and fork, bounded in time, and loud about refusals."""

import bisect
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from . import _management, _wire, events, unary
from ._link import Link, link_to, redialling
from .copies import COPY_TAG
from .errors import ConnectionFailed, KubeMQError, TimedOut, TooLarge
from .messages import Depth, Limits, Message, ServerInfo, in_batches
from .settings import Settings
from .signals import uninterrupted

__all__ = ["Client"]

#: A deadline allows for sending at this many bytes a second.
_SLOWEST_UPLOAD = 2 * 2**20
_BATCH_BYTES = 2 * 2**20
#: A batch of one message of up to this size is given up after this many seconds.
_REPEATABLE_BYTES, _UNANSWERED = 64 * 2**10, 0.5
#: For about this many seconds, TCP goes on trying to deliver a request.
_LAST_RETRANSMISSION = 1000
#: Limits beyond a year make no difference to us.
_LONGEST_LIMIT = 365 * 86400
#: Past this many names, a list of all channels costs the server less than its filter does.
_MOST_NAMES = 64

#: By address, the clock of a server in this process, which can jump between two of its stamps.
clocks: dict[str, Callable[[], float]] = {}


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
        if link.clock_offset is None:
            # Both parts are cut to whole seconds. Within that margin, our own clock is as good.
            earliest = reply.ServerStartTime + reply.ServerUpTimeSeconds
            now = min(max(time.time(), earliest), earliest + 2) if earliest else time.time()
            link.clock_offset = now - time.monotonic()
        return ServerInfo(reply.Host, reply.Version, reply.ServerStartTime)

    def send(self, message: Message) -> None:
        """Store a message on a queue channel, and return once the server has confirmed it."""
        link = link_to(self.settings)
        request = _wire.encode(message, link.queues_id, self.settings)
        started = time.monotonic()
        result = link.call(
            link.stub.SendQueueMessage, request, self.deadline(self._checked_size(message))
        )
        link.time_round_trip(started)
        if result.IsError:
            raise _wire.reply_error(f"store a message on {request.Channel!r}", result.Error)
        link.clock_offset = result.SentAt / 1e9 - time.monotonic()

    def round_trip(self) -> float:
        """Return about how many seconds a small call takes."""
        return link_to(self.settings).round_trip

    def most_in_a_read(self) -> int:
        return link_to(self.settings).most_in_a_read

    def now(self) -> float:
        """Return the time by the server's clock, which stamps messages."""
        if clocks and (clock := clocks.get(self.settings.address)):
            return clock()
        while (offset := link_to(self.settings).clock_offset) is None:
            self.ping()
        return time.monotonic() + offset

    def send_batch(self, messages: Iterable[Message], patience: float | None = None) -> None:
        """Store messages in order. If this raises, some of them may have been stored.

        The community server now and then stores a batch and never answers, which it does not do
        for a single send. Prefer `send` where a timeout would cost more than the extra calls.
        """
        for batch in in_batches(messages, min(_BATCH_BYTES, self.settings.max_send_size // 2)):
            if len(batch) == 1:
                self.send(batch[0])
                continue
            link = link_to(self.settings)
            request = _batch_request(link, batch)
            timeout = self.deadline(request.ByteSize(), patience)
            if (reply := link.attempt(link.stub.SendQueueMessagesBatch, request, timeout)) is None:
                raise TimedOut(f"KubeMQ at {self.settings.address} did not answer in time")
            _check_batch(batch, reply)

    @uninterrupted()
    def start_sending(self, messages: Sequence[Message]) -> Callable[[float], None]:
        """Send a small batch without waiting.

        Return a call that waits some seconds for the answer, and raises if that is a refusal.
        """
        link = link_to(self.settings)
        request, timeout = _batch_request(link, messages), self.settings.connection_timeout
        call = link.stub.SendQueueMessagesBatch.future(request, timeout, link.metadata)
        call.add_done_callback(lambda _: call)  # gRPC cancels a call that nothing refers to.

        def raise_if_refused(seconds: float) -> None:
            with contextlib.suppress(grpc.FutureTimeoutError):
                if not call.exception(seconds):
                    _check_batch(messages, call.result())

        return raise_if_refused

    def send_copies(self, messages: Sequence[Message]) -> None:
        """Like `send_batch`, for channels that a `Reader` reads.

        If the batch goes unanswered, its messages are sent one by one. The reader drops doubles.
        """
        if len(messages) == 1:
            return self.send(messages[0])
        batch = secrets.token_hex(8)
        for number, message in enumerate(messages):
            message.tags.setdefault(COPY_TAG, f"/{batch}.{number}")
        try:
            self.send_batch(messages, 2 * _UNANSWERED + 20 * self.round_trip())
        except TimedOut:
            for message in messages:
                self.send(message)

    def send_repeatable(self, *messages: Message) -> None:
        """Like `send`, for messages that do no harm if a second copy is stored later.

        For `send`, the server opens an internal connection for each channel, which costs more
        than the channel itself. Batches share connections, but may go unanswered.
        """
        if sum(len(each.body) for each in messages) <= _REPEATABLE_BYTES:
            link = link_to(self.settings)
            request = _batch_request(link, messages)
            if reply := link.attempt(link.stub.SendQueueMessagesBatch, request, _UNANSWERED):
                _check_batch(messages, reply)
                return
        for message in messages:
            self.send(message)

    @redialling
    def peek(self, channel: str, count: int = 1, wait: int = 1) -> list[Message]:
        """Return the oldest `count` messages and leave them. With fewer, it takes all of `wait`.

        The server serves one peek at a time on a channel.
        """
        link = link_to(self.settings)
        request = unary.request(link, channel, count, wait)
        timeout = wait + self.settings.connection_timeout
        return unary.messages_of(
            link, channel, request, link.call(link.stub.ReceiveQueueMessages, request, timeout)
        )

    def take(self, channel: str, count: int = 1) -> list[Message]:
        """Remove and return the oldest `count` messages. With fewer, this takes a second.

        If it fails, the messages may be gone.
        """
        link = link_to(self.settings)
        request = unary.request(link, channel, count, 1, peek=False)
        timeout = 1 + self.settings.connection_timeout
        return unary.messages_of(
            link, channel, request, link.call(link.stub.ReceiveQueueMessages, request, timeout)
        )

    def watch(
        self, channel: str, wait: int, on_done: Callable[[], None] = lambda: None
    ) -> unary.Pending:
        """Start a peek that lasts until a channel has a message, or for `wait` seconds."""
        link = link_to(self.settings)
        # The server's wait starts only after other clients' peeks on the channel have ended.
        # They are watching meanwhile, so running out of time just means "nothing yet".
        asked = unary.request(link, channel, 1, wait)
        return unary.Pending(link, channel, asked, wait * 1.2, on_done)

    def start_peek(self, channel: str, count: int, size: int = 0) -> unary.Pending:
        """Like `peek`, without waiting for the answer, which may have `size` bytes."""
        link = link_to(self.settings)
        asked = unary.request(link, channel, count, 1)
        return unary.Pending(link, channel, asked, self.deadline(size) + 1, lambda: None)

    def start_take(self, channel: str, count: int, on_done: Callable[[], None]) -> unary.Pending:
        """Like `take`, without waiting. It is not given up while an answer could still come."""
        link = link_to(self.settings)
        asked = unary.request(link, channel, count, 1, peek=False)
        return unary.Pending(link, channel, asked, _LAST_RETRANSMISSION, on_done)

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
    ) -> events.Subscription:
        """Return an active subscription."""
        link = link_to(self.settings)
        subscription = events.Subscription(link, channel, on_event, on_error, group)
        try:
            subscription.catch_up()
        except BaseException:
            subscription.close()
            raise
        return subscription

    def follow(
        self,
        channel: str,
        start: int,
        on_event: Callable[[Message], None],
        on_error: Callable[[KubeMQError], None] = lambda error: None,
        client_id: str = "",
    ) -> events.Subscription:
        """Begin to read an Events Store channel at a sequence number, or with 1 at its start.

        The server remembers each `client_id` for good, and resumes it whatever `start` says.
        """
        link = link_to(self.settings)
        return events.Subscription(link, channel, on_event, on_error, "", start, client_id)

    def publisher(self, on_error: Callable[[KubeMQError], None]) -> events.Publisher:
        return events.Publisher(link_to(self.settings), on_error)

    def has_subscriber(self, channel: str, group: str) -> bool:
        """Whether the server has a subscription in a group, be its process awake or not."""
        return events.has_subscriber(link_to(self.settings), channel, group)

    def evict(self, client_id: str) -> bool:
        """Have the server's store drop a client that is gone. Return False if it is connected."""
        return events.evict(link_to(self.settings), client_id)

    def depths(self, channels: Sequence[str]) -> dict[str, Depth]:
        """Return the depth of each channel for which `candidates` leaves no doubt."""
        found = self.candidates(channels)
        claims = Counter(map(id, found.values()))
        return {
            name: each[0] if each else Depth(0)
            for name, each in found.items()
            if len(each) * claims[id(each)] < 2
        }

    def candidates(self, channels: Sequence[str]) -> dict[str, list[Depth]]:
        """Return the depths that may be each channel's, or nothing if the server cannot tell.

        The community server reports `EU.x`, `US.x` and `x` all as `x`. If a channel exists, its
        depth is among those returned. This is for counts and diagnosis, and may be 15 s behind.
        """
        own = {channel: self.settings.on_server(channel) for channel in channels}
        names = {name for each in own.values() for name in (each, each.strip(_wire.TRIMMED))}
        # The server compares every name that we give with every channel that it has.
        asked = ";".join(names) if len(names) <= _MOST_NAMES and "" not in names else ""
        if not channels or (reported := self._report(asked)) is None:
            return {}
        trims = link_to(self.settings).has_queues_info
        return {
            channel: reported.get(name)
            or (reported.get(name.strip(_wire.TRIMMED), []) if trims else [])
            for channel, name in own.items()
        }

    @redialling
    def numbers_its_queues(self) -> bool:
        """Whether depths come with sequence numbers, as they do from the community server."""
        link = link_to(self.settings)
        if link.has_queues_info is None:
            link.list_queues("kombu.probe")
        return bool(link.has_queues_info)

    def list_channels(self) -> dict[str, int] | None:
        """Return how many messages wait on every queue channel, by the name that the server gives.

        That covers all namespaces. It is None if the server cannot tell.
        """
        if (reported := self._report("")) is None:
            return None
        return {name: sum(depth.waiting for depth in each) for name, each in reported.items()}

    @redialling
    def _report(self, names: str) -> dict[str, list[Depth]] | None:
        link = link_to(self.settings)
        if (queues := link.list_queues(names)) is None:
            listed = _management.list_channels(link)
            return None if listed is None else {name: [Depth(n)] for name, n in listed.items()}
        reported: dict[str, list[Depth]] = {}
        for queue in queues:
            reported.setdefault(queue.name, []).append(_wire.depth_of(queue))
        return reported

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
            probe = _wire.encode(Message("kombu.probe", b"probe"), link.queues_id, self.settings)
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

    def deadline(self, size: int, patience: float | None = None) -> float:
        """Return the seconds to allow for a call that carries this many bytes."""
        return (patience or self.settings.connection_timeout) + size / _SLOWEST_UPLOAD

    def _checked_size(self, message: Message) -> int:
        if (size := len(message.body)) > (limit := self.settings.max_send_size):
            raise TooLarge(f"A message of {size} bytes is larger than max_send_size ({limit})")
        return size


def _batch_request(link: Link, batch: Iterable[Message]) -> Any:
    return pb.QueueMessagesBatchRequest(
        Messages=[_wire.encode(message, link.queues_id, link.settings) for message in batch]
    )


def _check_batch(batch: Iterable[Message], reply: Any) -> None:
    # The reply's HaveErrors stays false when a message fails validation.
    for message, result in zip(batch, reply.Results, strict=True):
        if result.IsError:
            raise _wire.reply_error(f"store a message on {message.channel!r}", result.Error)
        if not result.SentAt:
            # If its internal connection closes halfway, the server skips the rest with no error.
            raise ConnectionFailed(f"KubeMQ did not confirm a message on {message.channel!r}")
