"""Peeking at a queue channel and taking from it, with calls that open no transaction."""

import threading
from collections.abc import Callable
from typing import Any

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from . import _wire
from ._link import Link, Stream
from .errors import TimedOut, TooLarge
from .messages import Message
from .signals import uninterrupted

__all__ = ["Pending"]


def request(link: Link, channel: str, count: int, wait: int, *, peek: bool = True) -> Any:
    return pb.ReceiveQueueMessagesRequest(
        ClientID=link.queues_id,
        Channel=link.settings.on_server(channel),
        MaxNumberOfMessages=count,
        WaitTimeSeconds=wait,
        IsPeak=peek,
    )


def messages_of(link: Link, channel: str, asked: Any, reply: Any) -> list[Message]:
    if reply.IsError and "Error 122" in reply.Error:
        # No call tells the server's limit, so each refusal lowers our guess.
        link.most_in_a_read = max(min(link.most_in_a_read, asked.MaxNumberOfMessages * 3 // 4), 1)
        raise TooLarge(f"KubeMQ refused a read of {asked.MaxNumberOfMessages}: {reply.Error}")
    if reply.IsError:
        raise _wire.reply_error(f"read from {asked.Channel!r}", reply.Error)
    return [_wire.decode(message, channel) for message in reply.Messages]


class Pending:
    """A peek or a take that is under way, with no thread of its own. Any thread may close it.

    `on_done` is called on a thread of gRPC's, so it must only wake whoever wants the result.
    """

    @uninterrupted()
    def __init__(
        self, link: Link, channel: str, asked: Any, timeout: float, on_done: Callable[[], None]
    ) -> None:
        self._channel, self._asked = channel, asked
        call = link.stub.ReceiveQueueMessages.future(asked, timeout, link.metadata)
        # What a take has removed is only in its answer, so the link must never cancel one.
        self._stream = stream = Stream(link, call, asked.Channel, watched=asked.IsPeak)
        self._done = done = threading.Event()

        def finish(call: object) -> None:
            link.forget(stream)
            done.set()
            on_done()

        call.add_done_callback(finish)

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, seconds: float) -> bool:
        return self._done.wait(seconds)

    def messages(self) -> list[Message]:
        """Wait for the answer."""
        self._done.wait()
        stream = self._stream
        try:
            reply = stream.call.result()
        except (grpc.RpcError, grpc.FutureCancelledError) as error:
            if stream.closed:
                return []
            if stream.reason or stream.call.code() not in _wire.OUT_OF_TIME:
                raise stream.failure(error) from None
            reply = None
        if reply is None:
            raise TimedOut(f"KubeMQ did not answer in time for {self._channel!r}")
        return messages_of(stream.link, self._channel, self._asked, reply)

    def result(self) -> Message | None:
        """Wait for a peek's first message. One that ran out of time has found none."""
        try:
            return next(iter(self.messages()), None)
        except TimedOut:
            if not self._asked.IsPeak:
                raise
            return None

    def close(self) -> None:
        self._stream.close()
