"""What the fake shows a test: queue messages, and the Celery tasks inside them."""

import base64
import dataclasses
import json
from datetime import datetime, timezone
from importlib import import_module
from typing import Any

from kubemq.grpc import kubemq_pb2 as pb

from .._wire import PROBE_TASK
from .clock import SECOND

_REASON = "kombu-dead-reason"
_SHOWN_BYTES = 60


@dataclasses.dataclass(frozen=True, kw_only=True)
class Message:
    """A queue message at the moment of asking. Times are on the broker's clock."""

    id: str
    channel: str
    body: bytes
    metadata: str
    tags: dict[str, str]
    receive_count: int
    delayed_until: datetime | None
    expires_at: datetime | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A Celery task as it was sent. The fields up to `queue` decide whether two are equal."""

    id: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    eta: datetime | None
    queue: str
    priority: int = dataclasses.field(default=0, compare=False)
    expires: datetime | None = dataclasses.field(default=None, compare=False)
    retries: int = dataclasses.field(default=0, compare=False)
    headers: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    #: Why it is a dead letter.
    reason: str | None = dataclasses.field(default=None, compare=False)


def _time(nanoseconds: int) -> datetime | None:
    return datetime.fromtimestamp(nanoseconds / SECOND, timezone.utc) if nanoseconds else None


def _date(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text.replace("Z", "+00:00")) if text else None


def to_message(message: pb.QueueMessage, *, held: bool = False) -> Message:
    return Message(
        id=message.MessageID,
        channel=message.Channel,
        body=message.Body,
        metadata=message.Metadata,
        tags=dict(message.Tags),
        receive_count=message.Attributes.ReceiveCount + held,
        delayed_until=_time(message.Attributes.DelayedTo),
        expires_at=_time(message.Attributes.ExpirationAt),
    )


def summary(message: Message) -> str:
    """A task's name and the start of its ID, or else the start of the body."""
    try:
        headers = json.loads(message.body)["headers"]
        return f"{headers['task']}[{headers['id'][:8]}]"
    except (ValueError, LookupError, TypeError, RecursionError):
        return repr(message.body[:_SHOWN_BYTES])


def to_tasks(messages: list[pb.QueueMessage], *, dead: bool) -> list[Task]:
    """A transport may send an envelope again, to delay or redeliver it. That counts once."""
    tasks: dict[tuple[str, str], Task] = {}
    for message in messages:
        if (not dead or _REASON in message.Tags) and (task := _to_task(message)):
            publish = json.loads(message.Body)["properties"].get("delivery_tag", message.MessageID)
            tasks.setdefault((publish, task.queue), task)
    return list(tasks.values())


def _to_task(message: pb.QueueMessage) -> Task | None:
    """Decode a Kombu envelope that holds a task, in either of Celery's two protocols."""
    try:
        envelope = json.loads(message.Body)
        headers, properties = envelope["headers"], envelope["properties"]
        body, content_type = envelope["body"], envelope["content-type"]
        if properties.get("body_encoding") == "base64":
            body = base64.b64decode(body)
        version_2 = "task" in headers
        if version_2 and headers["task"] == PROBE_TASK:
            return None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None

    # Whoever sent an envelope has Kombu, and has registered the serializer that it names.
    compression = import_module("kombu.compression")
    serialization = import_module("kombu.serialization")

    try:
        if "compression" in headers:
            body = compression.decompress(body, headers["compression"])
        encoding = envelope.get("content-encoding")
        payload = serialization.loads(body, content_type, encoding, accept=[content_type])
    except import_module("kombu.exceptions").KombuError:
        if version_2:
            raise
        return None
    if version_2:
        fields = {**headers, "args": payload[0], "kwargs": payload[1]}
    elif isinstance(payload, dict) and {"task", "id", "args", "kwargs"} <= payload.keys():
        fields = payload
    else:
        return None
    return Task(
        id=fields["id"],
        name=fields["task"],
        args=tuple(fields["args"]),
        kwargs=fields["kwargs"],
        eta=_date(fields.get("eta")),
        queue=message.Tags.get("queue") or message.Channel,
        priority=int(properties.get("priority") or 0),
        expires=_date(fields.get("expires")),
        retries=fields.get("retries") or 0,
        headers=headers,
        reason=message.Tags.get(_REASON),
    )
