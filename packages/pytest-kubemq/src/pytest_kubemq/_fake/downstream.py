"""One QueuesDownstream stream: its Gets, and the transactions that they open."""

import uuid

from kubemq.grpc import kubemq_pb2 as pb

from . import errors, names
from .call import Call
from .errors import Refusal
from .queue import Queue, Reader
from .queues import Queues, copy

_MIN_WAIT_MS = 1000
_DEFAULT_MAX_ITEMS = 200_000

_VERBS = {
    pb.AckAll: "ack",
    pb.AckRange: "ack",
    pb.NAckAll: "nack",
    pb.NAckRange: "nack",
    pb.ReQueueAll: "requeue",
    pb.ReQueueRange: "requeue",
}
_RANGES = (pb.AckRange, pb.NAckRange, pb.ReQueueRange)


class Downstream:
    def __init__(self, queues: Queues, call: Call) -> None:
        self._queues = queues
        self._call = call
        self._open: dict[str, tuple[Queue, Reader]] = {}
        # The server remembers these too, and words its errors differently for them.
        self._closed: set[str] = set()

    def handle(self, request: pb.QueuesDownstreamRequest) -> pb.QueuesDownstreamResponse | None:
        """Carry out one request. Settling and closing get no reply unless they fail."""
        kind, transaction = request.RequestTypeData, request.RefTransactionId
        reply = pb.QueuesDownstreamResponse(
            TransactionId=transaction, RefRequestId=request.RequestID, RequestTypeData=kind
        )
        try:
            if kind == pb.Get:
                reply.TransactionId = str(uuid.uuid4())
                self._get(request, reply)
            elif transaction not in self._open and transaction not in self._closed:
                raise Refusal(errors.NO_TRANSACTION)
            elif kind in _VERBS:
                self._settle(request)
                return None
            elif kind == pb.CloseByClient:
                self._close(transaction)
                return None
            elif kind != pb.ActiveOffsets:
                reply.RequestTypeData = pb.PollRequestTypeUnknown
                raise Refusal(errors.UNKNOWN_REQUEST)
            elif transaction in self._closed:
                raise Refusal(errors.CLOSED_OFFSETS)
            else:
                reply.ActiveOffsets.extend(self._open[transaction][1].held)
        except Refusal as refusal:
            reply.IsError, reply.Error = True, str(refusal)
        return reply

    def close(self) -> None:
        """Hand back whatever the stream still holds."""
        for transaction in list(self._open):
            self._close(transaction)

    def _get(self, request: pb.QueuesDownstreamRequest, reply: pb.QueuesDownstreamResponse) -> None:
        names.check_client(request.ClientID)
        names.check_queue(request.Channel)
        queue = self._queues.open_to_read(request.Channel)
        wanted = request.MaxItems if request.MaxItems > 0 else _DEFAULT_MAX_ITEMS
        reader = queue.join(wanted, self._call.wake)
        transaction = reply.TransactionId
        self._open[transaction] = queue, reader

        # The wait outlives a cancelled stream, so an AutoAck Get can take a message for nobody.
        timeout = max(request.WaitTimeout, _MIN_WAIT_MS) / 1000
        self._call.wait(lambda: len(reader.inbox) >= wanted, timeout)
        if self._call.aborted:
            raise Refusal(errors.SHUTTING_DOWN)

        taken = [reader.inbox.popleft() for _ in range(min(wanted, len(reader.inbox)))]
        for message in taken:
            expired = self._queues.is_expired(message)
            if expired:
                self._queues.metrics.sent("queues", request.Channel)
            else:
                # The server counts what a Get returns under its sender's ID, not its reader's.
                self._queues.metrics.received("queues", request.Channel, message.ClientID)
                reader.held[message.Attributes.Sequence] = message
                reply.Messages.append(message)
                reply.Messages[-1].Attributes.ReceiveCount += 1
            if expired or request.AutoAck:
                queue.settle(reader, message.Attributes.Sequence)
        # A Get that found only expired messages is empty, yet its transaction stays open.
        if request.AutoAck or not taken:
            self._close(transaction)
        elif limit := self._queues.settings.transaction_timeout:
            clock = self._queues.clock
            clock.call_at(clock.after(limit), lambda: self._close(transaction))

    def _settle(self, request: pb.QueuesDownstreamRequest) -> None:
        kind, transaction = request.RequestTypeData, request.RefTransactionId
        verb = _VERBS[kind]
        if transaction in self._closed:
            raise Refusal(errors.CLOSED.format("ack" if kind == pb.ReQueueAll else verb))
        if verb == "requeue" and not request.ReQueueChannel:
            raise Refusal(errors.NO_DESTINATION)
        if kind in _RANGES and not request.SequenceRange:
            raise Refusal(errors.EMPTY_RANGE.format(verb))

        queue, reader = self._open[transaction]
        # The server walks a whole transaction in no set order. Backwards shows that every time.
        sequences = request.SequenceRange if kind in _RANGES else list(reversed(reader.held))
        for sequence in sequences:
            if sequence not in reader.held:
                noun = "nack" if verb == "nack" else "ack"
                raise Refusal(errors.BAD_SEQUENCE.format(noun, sequence))
            if verb == "nack":
                self._queues.nack(reader.held[sequence])
            elif verb == "requeue":
                self._requeue(reader.held[sequence], request.ReQueueChannel)
            queue.settle(reader, sequence)
        if not reader.held:
            self._close(transaction)

    def _requeue(self, message: pb.QueueMessage, channel: str) -> None:
        moved = copy(message)
        moved.Channel = channel
        if (result := self._queues.send(moved)).IsError:
            raise Refusal(errors.REQUEUE_FAILED.format(message.Attributes.Sequence, result.Error))

    def _close(self, transaction: str) -> None:
        if transaction in self._open:
            queue, reader = self._open.pop(transaction)
            if reader.dead_client:
                reader.held.clear()
            else:
                queue.leave(reader)
            self._closed.add(transaction)
