"""All queue channels, and the rules for what enters them: limits, delay, expiry, dead letters."""

import functools
import secrets
from collections.abc import Callable

from kubemq.grpc import kubemq_pb2 as pb

from .._settings import Settings
from . import errors, names
from .clients import Clients
from .clock import SECOND, Clock
from .delays import Delays
from .errors import Refusal
from .metrics import Metrics
from .queue import Queue


def new_id() -> str:
    """An ID of 22 characters, like those that the server makes up."""
    return secrets.token_hex(11)


def copy(message: pb.QueueMessage) -> pb.QueueMessage:
    duplicate = pb.QueueMessage()
    duplicate.CopyFrom(message)
    return duplicate


def as_delivered(message: pb.QueueMessage) -> pb.QueueMessage:
    """A copy that counts this delivery. The stored message does not: only a nack stores that."""
    delivered = copy(message)
    delivered.Attributes.ReceiveCount += 1
    return delivered


class Queues:
    def __init__(self, clock: Clock, settings: Settings, is_full: Callable[[], bool]) -> None:
        self.is_full = is_full
        self.clock = clock
        self.settings = settings
        self.channels: dict[str, Queue] = {}
        self.delays = Delays(clock, settings, self._release)
        self.dead_letters: list[pb.QueueMessage] = []
        self.clients = Clients()
        self.metrics = Metrics()

    def crash(self) -> None:
        """Leave each open read as a reader that nobody owns. A real crash spares some of them."""
        for queue in self.channels.values():
            for reader in queue.readers:
                if not reader.dead_client:
                    queue.abandon(reader, self.clients.add())

    def take_over(self, client_id: str) -> None:
        """Connect to the store under an ID, which ends the readers of a dead client that had it."""
        if client_id == self.clients.own:
            raise Refusal(errors.CLIENT_ID_IN_USE)
        for queue in self.channels.values():
            for reader in [each for each in queue.readers if each.dead_client == client_id]:
                queue.leave(reader)
                self.clients.delete(client_id)

    def send(self, message: pb.QueueMessage) -> pb.SendQueueMessageResult:
        """Store `message`, which is changed and kept. A refusal is reported in the result."""
        message.MessageID = message.MessageID or new_id()
        try:
            self._check(message)
            now, policy = self.clock.now(), message.Policy
            policy.MaxReceiveCount = policy.MaxReceiveCount or self.settings.max_receive_count
            message.ClearField("Attributes")
            attributes = message.Attributes
            if policy.ExpirationSeconds:
                lifetime = policy.DelaySeconds + policy.ExpirationSeconds
                attributes.ExpirationAt = now + lifetime * SECOND
            if policy.DelaySeconds:
                attributes.DelayedTo = now + policy.DelaySeconds * SECOND
                self.delays.add(message)
                self.metrics.sent("queues", message.Channel)
            else:
                self.open(message.Channel).append(message)
        except Refusal as refusal:
            return pb.SendQueueMessageResult(
                MessageID=message.MessageID, IsError=True, Error=str(refusal)
            )
        return pb.SendQueueMessageResult(
            MessageID=message.MessageID,
            SentAt=now,
            ExpirationAt=attributes.ExpirationAt,
            DelayedTo=attributes.DelayedTo,
        )

    def open(self, name: str) -> Queue:
        """The channel of this name, made on first use."""
        if name not in self.channels:
            if error := names.store_error(names.QUEUE_FOLDER, name):
                raise Refusal(error)
            if self.is_full():
                raise Refusal(errors.TOO_MANY_CHANNELS)
            self.channels[name] = Queue(self.clock, self.settings)
            self._drop_when_inactive(name, self.channels[name])
        return self.channels[name]

    def open_to_read(self, name: str) -> Queue:
        no_room = name not in self.channels and self.is_full()
        if no_room or names.store_error(names.QUEUE_FOLDER, name):
            raise Refusal(errors.CANNOT_SUBSCRIBE)
        queue = self.open(name)
        if ":" in name:  # Such a queue can be written to, but never read.
            raise Refusal(errors.CANNOT_SUBSCRIBE)
        return queue

    def is_expired(self, message: pb.QueueMessage) -> bool:
        return 0 < message.Attributes.ExpirationAt < self.clock.now()

    def nack(self, message: pb.QueueMessage) -> None:
        """Put a copy at the tail of its queue, unless that delivery was its last."""
        again = as_delivered(message)
        policy = message.Policy
        if not 0 < policy.MaxReceiveCount <= again.Attributes.ReceiveCount:
            self.open(again.Channel).append(again)
        elif (target := policy.MaxReceiveQueue) and not names.store_error(
            names.QUEUE_FOLDER, target
        ):
            again.Channel = target
            again.Policy.Clear()
            again.Attributes.ReceiveCount = 0
            again.Attributes.ReRouted = True
            again.Attributes.ReRoutedFromQueue = message.Channel
            self.dead_letters.append(again)
            self.metrics.sent("queues", target, again.ClientID)
            self.open(target).append(again)

    def _check(self, message: pb.QueueMessage) -> None:
        policy, settings = message.Policy, self.settings
        names.check_client(message.ClientID)
        names.check_queue(message.Channel)
        if not message.Metadata and not message.Body:
            raise Refusal(errors.EMPTY_MESSAGE)
        if not 0 <= policy.ExpirationSeconds <= settings.max_expiration_seconds:
            raise Refusal(errors.EXPIRATION)
        if not 0 <= policy.MaxReceiveCount <= settings.max_receive_count:
            raise Refusal(errors.RECEIVE_COUNT)
        if not 0 <= policy.DelaySeconds <= settings.max_delay_seconds:
            raise Refusal(errors.DELAY)
        if policy.MaxReceiveQueue:
            names.check_queue(policy.MaxReceiveQueue)

    def _release(self, message: pb.QueueMessage) -> None:
        # If the store refuses the name now, the message is lost and nobody is told.
        message.Policy.DelaySeconds = 0
        self.send(message)

    def _drop_when_inactive(self, name: str, queue: Queue) -> None:
        if self.channels.get(name) is not queue:
            return
        now = self.clock.now()
        since = now if queue.readers else queue.last_active
        deadline = since + int(self.settings.max_inactive_seconds * SECOND)
        if deadline <= now:
            del self.channels[name]
        else:
            self.clock.call_at(deadline, functools.partial(self._drop_when_inactive, name, queue))
