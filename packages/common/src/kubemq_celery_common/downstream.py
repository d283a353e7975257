"""Receiving from queue channels in transactions."""

import itertools
import math
import queue
import time
from collections.abc import Iterable
from typing import Any

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from . import _wire
from ._link import Link, Stream
from .errors import KubeMQError, TimedOut
from .messages import Message, Transaction
from .signals import uninterrupted

__all__ = ["Downstream"]

# The server remembers every transaction of a stream, bodies included, until the stream ends.
_MAX_GETS = 200
_MAX_BYTES = 16 * 2**20

#: Seconds of patience for each message that the server has to copy or hand over.
_PER_MESSAGE = 0.05
#: gRPC rounds the deadline that it sends to the server.
_DEADLINE_SLACK = 0.05


class Downstream:
    """One receiving stream, used by one thread at a time. Any thread may close it.

    The server takes a stream's requests strictly in order, and answers a settlement only if it
    failed. So nothing is known to be settled until `confirm` or a later `get` has returned.
    Closing the stream returns whatever it still holds to the head of its channel.
    """

    @uninterrupted()
    def __init__(self, link: Link, lifetime: float | None) -> None:
        self._link = link
        self._ends = time.monotonic() + (lifetime or math.inf)
        self._requests: queue.SimpleQueue[pb.QueuesDownstreamRequest | None] = queue.SimpleQueue()
        call = link.stub.QueuesDownstream(iter(self._requests.get, None), lifetime, link.metadata)
        self._stream = Stream(link, call)
        self._ids = itertools.count()
        self._gets = self._bytes = self._held = 0

    def __enter__(self) -> "Downstream":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def worn(self) -> bool:
        """Whether the stream should be replaced, to free the server's memory."""
        return self._gets >= _MAX_GETS or self._bytes >= _MAX_BYTES

    @property
    def time_left(self) -> float:
        return self._ends - time.monotonic()

    def get(self, channel: str, count: int = 1, wait: float = 1.0) -> Transaction:
        """Take `count` messages. With fewer there, this takes all of `wait`, and at least 1 s."""
        name = self._link.settings.on_server(channel)
        sent = self._send(pb.Get, Channel=name, MaxItems=count, WaitTimeout=int(wait * 1000))
        self._held, self._stream.channel = count, name
        reply = self._reply_to(sent, wait)
        if reply.IsError:
            raise _wire.reply_error(f"read from {name!r}", reply.Error)
        # When readers share a channel, the server can put a message in one reply twice.
        distinct = {each.Attributes.Sequence: each for each in reply.Messages}
        messages = [_wire.decode(each, channel) for each in distinct.values()]
        taken = Transaction(reply.TransactionId, messages)
        self._gets += 1
        self._bytes += sum(len(message.body) for message in taken.messages)
        if not taken.messages:
            # A Get that met only expired messages stays open, and would strand later ones.
            self.release(taken)
        return taken

    def ack(self, transaction: Transaction, messages: Iterable[Message] | None = None) -> None:
        """Remove the given messages of a transaction, or all that it still holds."""
        if messages is None:
            self._send(pb.AckAll, RefTransactionId=transaction.id)
        else:
            self._settle(pb.AckRange, transaction, messages)

    def move(self, transaction: Transaction, messages: Iterable[Message], channel: str) -> None:
        """Have the server move messages, in order, to the tail of a channel."""
        name = self._link.settings.on_server(channel)
        self._settle(pb.ReQueueRange, transaction, messages, ReQueueChannel=name)

    def release(self, transaction: Transaction) -> None:
        """Return what a transaction still holds to the head of its channel."""
        self._send(pb.CloseByClient, RefTransactionId=transaction.id)

    def confirm(self, transaction: Transaction) -> bool:
        """Wait for all earlier requests, and tell whether the transaction is still open."""
        reply = self._reply_to(self._send(pb.ActiveOffsets, RefTransactionId=transaction.id), 0)
        return not reply.IsError and bool(reply.ActiveOffsets)

    def close(self) -> None:
        self._stream.close()
        self._requests.put(None)

    def _settle(
        self, kind: Any, transaction: Transaction, messages: Iterable[Message], **fields: Any
    ) -> None:
        if sequences := [message.sequence for message in messages]:
            self._send(kind, RefTransactionId=transaction.id, SequenceRange=sequences, **fields)

    def _send(self, kind: Any, **fields: Any) -> str:
        request_id = str(next(self._ids))
        self._requests.put(
            pb.QueuesDownstreamRequest(
                RequestID=request_id, ClientID=self._link.queues_id, RequestTypeData=kind, **fields
            )
        )
        return request_id

    @uninterrupted()
    def _reply_to(self, request_id: str, wait: float) -> Any:
        stream = self._stream
        stream.patience = wait + self._link.settings.connection_timeout + self._held * _PER_MESSAGE
        try:
            while (reply := next(stream.call)).RefRequestId != request_id:
                if reply.IsError and reply.RequestTypeData != pb.CloseByClient:
                    raise _wire.reply_error("settle a message", reply.Error)
        except (grpc.RpcError, StopIteration) as error:
            raise self._failure(error) from None
        finally:
            stream.patience = None
        return reply

    def _failure(self, error: Exception) -> KubeMQError:
        # Either side may end the stream first, and each does it with a different status.
        if self.time_left < _DEADLINE_SLACK:
            return TimedOut(f"KubeMQ at {self._link.settings.address} did not answer in time")
        return self._stream.failure(error)
