"""The unary readers of a queue: receive, peek and purge. On one channel they run one at a time."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Generator

from kubemq.grpc import kubemq_pb2 as pb

from .._real_time import monotonic
from . import errors, names
from .call import Call
from .errors import Refusal
from .queue import Queue, Reader
from .queues import Queues, as_delivered, new_id

_DEFAULT_WAIT_SECONDS = 1
_PURGE_WINDOW = 1024
_PURGE_ACK_WAIT_SECONDS = 30

_Request = pb.ReceiveQueueMessagesRequest | pb.AckAllQueueMessagesRequest


def _wait(request: _Request) -> int:
    return int(request.WaitTimeSeconds or _DEFAULT_WAIT_SECONDS)


class UnaryReaders:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._turns: defaultdict[str, deque[Call]] = defaultdict(deque)

    def receive(
        self, request: pb.ReceiveQueueMessagesRequest, call: Call
    ) -> pb.ReceiveQueueMessagesResponse:
        wanted, peek = request.MaxNumberOfMessages, request.IsPeak
        reply = pb.ReceiveQueueMessagesResponse(
            RequestID=request.RequestID or new_id(), IsPeak=peek
        )
        metrics = self._queues.metrics
        metrics.received("queues", request.Channel)
        try:
            names.check_client(request.ClientID)
            names.check_queue(request.Channel)
            if not 1 <= wanted <= self._queues.settings.max_number_of_messages:
                raise Refusal(errors.MAX_MESSAGES)
            if peek:
                arrivals = self._read(request, call, wanted, _wait(request) + 1)
            else:
                arrivals = self._read(request, call, 1, self._queues.settings.dead_take_seconds)
            with contextlib.closing(arrivals):
                for queue, reader, message in arrivals:
                    expired = self._queues.is_expired(message)
                    if expired or not peek:
                        queue.settle(reader, message.Attributes.Sequence)
                    if expired:
                        reply.MessagesExpired += 1
                        metrics.sent("queues", request.Channel)
                        continue
                    if not peek:
                        metrics.received("queues", request.Channel, request.ClientID)
                    reply.Messages.append(as_delivered(message))
                    reply.MessagesReceived += 1
                    if reply.MessagesReceived == wanted:
                        break
        except Refusal as refusal:
            reply.IsError, reply.Error = True, str(refusal)
        return reply

    def purge(
        self, request: pb.AckAllQueueMessagesRequest, call: Call
    ) -> pb.AckAllQueueMessagesResponse:
        reply = pb.AckAllQueueMessagesResponse(RequestID=request.RequestID or new_id())
        self._queues.metrics.received("queues", request.Channel)
        try:
            names.check_client(request.ClientID)
            names.check_queue(request.Channel)
            arrivals = self._read(request, call, _PURGE_WINDOW, _PURGE_ACK_WAIT_SECONDS)
            for queue, reader, message in arrivals:
                queue.settle(reader, message.Attributes.Sequence)
                reply.AffectedMessages += 1
        except Refusal as refusal:
            reply.IsError, reply.Error = True, str(refusal)
        return reply

    def _read(
        self, request: _Request, call: Call, window: int, ack_wait: float
    ) -> Generator[tuple[Queue, Reader, pb.QueueMessage], None, None]:
        """Wait for this call's turn, and only then start its wait for messages.

        A call whose client has gone keeps its place in the line. At its turn it joins the queue
        and leaves at once, which is enough to strand a message behind a holder.
        """
        if not 0 <= request.WaitTimeSeconds <= self._queues.settings.max_wait_seconds:
            raise Refusal(errors.WAIT_TIMEOUT)
        with self._turn(request.Channel, call):
            if call.aborted:
                return
            queue = self._queues.open_to_read(request.Channel)
            reader = queue.join(window, call.wake, ack_wait)
            deadline = monotonic() + _wait(request)
            try:
                while (left := deadline - monotonic()) > 0 and not call.ended:
                    while reader.inbox:
                        yield queue, reader, reader.inbox.popleft()
                    call.wait(lambda: reader.inbox or call.cancelled, left)
            finally:
                if not reader.dead_client:
                    queue.leave(reader)

    @contextlib.contextmanager
    def _turn(self, channel: str, call: Call) -> Generator[None, None, None]:
        line = self._turns[channel]
        line.append(call)
        try:
            call.wait(lambda: line[0] is call)
            yield
        finally:
            line.remove(call)
            if line:
                line[0].wake()
            else:
                del self._turns[channel]
