"""Peeking at a queue channel and taking from it, with calls that open no transaction."""

import threading
from collections.abc import Callable
from typing import Any

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from . import _wire
from ._link import Link, Stream
from .errors import TimedOut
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


def messages_of(link: Link, channel: str, reply: Any) -> list[Message]:
    if reply.IsError:
        raise _wire.reply_error(f"read from {link.settings.on_server(channel)!r}", reply.Error)
    return [_wire.decode(message, channel) for message in reply.Messages]


class Pending:
    """A call that waits for one message, with no thread of its own. Any thread may close it.

    `on_done` is called on a thread of gRPC's, so it must only wake whoever wants the result.
    """

    @uninterrupted()
    def __init__(
        self, link: Link, channel: str, asked: Any, timeout: float, on_done: Callable[[], None]
    ) -> None:
        self._channel, self._peek = channel, asked.IsPeak
        call = link.stub.ReceiveQueueMessages.future(asked, timeout, link.metadata)
        self._stream = Stream(link, call, asked.Channel)
        self._done = done = threading.Event()

        def finish(call: object) -> None:
            done.set()
            on_done()

        call.add_done_callback(finish)

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, seconds: float) -> bool:
        return self._done.wait(seconds)

    def result(self) -> Message | None:
        """Wait for the message. A peek that ran out of time has found none; a take raises."""
        self._done.wait()
        stream = self._stream
        try:
            messages = messages_of(stream.link, self._channel, stream.call.result())
        except (grpc.RpcError, grpc.FutureCancelledError) as error:
            if stream.closed:
                return None
            if stream.reason or stream.call.code() not in _wire.OUT_OF_TIME:
                raise stream.failure(error) from None
            if self._peek:
                return None
            raise TimedOut(f"KubeMQ did not answer in time for {self._channel!r}") from None
        finally:
            stream.link.forget(stream)
        return messages[0] if messages else None

    def close(self) -> None:
        self._stream.close()
