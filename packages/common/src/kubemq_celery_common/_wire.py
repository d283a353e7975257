"""Conversion between our values and errors and those of protobuf and gRPC."""

import re
from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from kubemq.grpc import kubemq_pb2 as pb

from .errors import AuthenticationFailed, ConnectionFailed, KubeMQError, Refused, TimedOut, TooLarge
from .messages import Depth, Message
from .settings import Settings

# What a server that is starting or stopping reports in an otherwise normal reply.
_TRANSIENT = re.compile(r"Error (302|402|405|409)|connection closed|timeout$|context canceled")
_DENIED = re.compile(r"Error (41[2-5]|421)")
_TLS = re.compile(r"ssl|tls|certificate|peer name|hostname verification", re.IGNORECASE)

#: QueuesInfo trims these characters from both ends of each name, meaning to cut a prefix.
TRIMMED = "_QUES."

ID_IN_USE = ("clientID already registered", "duplicate durable")

_LIMITS = {
    "too many channels": "the server has reached STORE_MAX_QUEUES",
    "too many subscriptions": "the server has reached STORE_MAX_SUBSCRIBERS",
    "Error 121": "the server may be at STORE_MAX_QUEUES or STORE_MAX_SUBSCRIBERS, or out of files",
}

#: The server resets a call if its copy of the deadline passes first.
OUT_OF_TIME = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Unsupported(Refused):
    """This server does not have the call."""


def encode(message: Message, client_id: str, settings: Settings) -> pb.QueueMessage:
    encoded = pb.QueueMessage(
        MessageID=message.id,
        ClientID=client_id,
        Channel=settings.on_server(message.channel),
        Metadata=message.metadata,
        Body=message.body,
    )
    tags = encoded.Tags  # Quicker than passing the mapping above.
    for key, value in message.tags.items():
        tags[key] = value
    if message.delay or message.expiration:
        encoded.Policy.DelaySeconds = message.delay
        encoded.Policy.ExpirationSeconds = message.expiration
    return encoded


def decode(message: pb.QueueMessage, channel: str) -> Message:
    attributes = message.Attributes
    return Message(
        channel,
        message.Body,
        _tags_of(message),
        message.Metadata,
        message.MessageID,
        sequence=attributes.Sequence,
        timestamp=attributes.Timestamp / 1e9,
    )


def _tags_of(message: pb.QueueMessage) -> dict[str, str]:
    tags = message.Tags
    return {key: tags[key] for key in tags}  # Quicker than dict().


def pack(messages: Iterable[Message]) -> bytes:
    batch = pb.QueueMessagesBatchRequest()
    for message in messages:
        tags = batch.Messages.add(Metadata=message.metadata, Body=message.body).Tags
        for key, value in message.tags.items():
            tags[key] = value
    packed: bytes = batch.SerializeToString()
    return packed


def unpack(packed: bytes) -> list[Message]:
    """Return nothing if the bytes are not what `pack` makes."""
    try:
        messages = pb.QueueMessagesBatchRequest.FromString(packed).Messages
    except DecodeError:
        return []
    return [Message("", each.Body, _tags_of(each), each.Metadata) for each in messages]


def decode_event(event: pb.EventReceive, channel: str) -> Message:
    return Message(
        channel,
        event.Body,
        dict(event.Tags),
        event.Metadata,
        event.EventID,
        sequence=event.Sequence,
        timestamp=event.Timestamp / 1e9,
    )


def reply_error(action: str, text: str) -> KubeMQError:
    """Translate an error that came inside a reply."""
    if _TRANSIENT.search(text):
        return ConnectionFailed(f"KubeMQ could not {action}: {text}")
    kind = AuthenticationFailed if _DENIED.search(text) else Refused
    return kind(f"KubeMQ refused to {action}: {text}{_limit_behind(text)}")


def _limit_behind(text: str) -> str:
    return next((f" ({cause})" for sign, cause in _LIMITS.items() if sign in text), "")


def status_error(error: grpc.RpcError, settings: Settings, channel: str) -> KubeMQError:
    """Translate a failed call."""
    code, text = error.code(), error.details() or ""
    server = f"KubeMQ at {settings.address}"
    if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        if token := settings.token():
            text = text.replace(token, "**")
        if channel and code is grpc.StatusCode.PERMISSION_DENIED:
            return AuthenticationFailed(f"{server} does not allow the channel {channel!r}: {text}")
        if not token:
            return AuthenticationFailed(f"{server} requires a token (auth_token): {text}")
        return AuthenticationFailed(f"{server} rejected the token: {text}")
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return Unsupported(f"{server} does not support the call: {text}")
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return TooLarge(f"Too large for {server}, max_send_size or max_receive_size: {text}")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return TimedOut(f"{server} did not answer in time")
    if text.startswith("Error ") or _limit_behind(text) or any(s in text for s in ID_IN_USE):
        return reply_error(f"serve {channel!r}" if channel else "serve a call", text)
    if settings.tls_enabled and _TLS.search(text):
        return AuthenticationFailed(f"TLS with {server} failed; check the certificates: {text}")
    if "failed to connect" in text and "refused" not in text:
        # A server that wants TLS, or a client certificate, only closes the socket.
        wanted = "a valid client certificate" if settings.tls_enabled else "TLS (kubemq+tls://)"
        text += f" (if the server is up, it may require {wanted})"
    return ConnectionFailed(f"Cannot reach {server}: {text}")


def depth_of(queue: Any) -> Depth:
    """The server goes on counting as waiting the messages that its store has deleted."""
    dropped = queue.waiting - queue.messages if queue.readers else queue.first - 1
    return Depth(min(queue.waiting, queue.messages), queue.last, max(dropped, 0))


def _queues_info_types() -> tuple[Any, Any]:
    """Build the parts of QueuesInfo that we read. The SDK's stubs lack the call."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="queues_info.proto", syntax="proto3")
    request, reply, info, queue = (
        file.message_type.add(name=name).field for name in ("Request", "Reply", "Info", "Queue")
    )
    request.add(name="names", number=2, type=kinds.TYPE_STRING)
    reply.add(name="info", number=2, type_name="Info")
    info.add(name="queues", number=5, type_name="Queue", label=kinds.LABEL_REPEATED)
    queue.add(name="name", number=1, type=kinds.TYPE_STRING)
    counts = {"messages": 2, "first": 4, "last": 5, "waiting": 8, "readers": 9}
    for name, number in counts.items():
        queue.add(name=name, number=number, type=kinds.TYPE_INT64)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return (
        message_factory.GetMessageClass(pool.FindMessageTypeByName("Request")),
        message_factory.GetMessageClass(pool.FindMessageTypeByName("Reply")),
    )


QueuesInfoRequest, QueuesInfoReply = _queues_info_types()
