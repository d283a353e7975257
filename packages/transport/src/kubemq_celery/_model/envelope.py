"""Kombu's envelope as a message body, and the tags that go with it."""

import base64
import math
import time
from collections.abc import Collection, Mapping
from datetime import datetime, timezone
from typing import Any

from kombu import compression, serialization
from kombu.utils import json
from kombu.utils.encoding import str_to_bytes

from kubemq_celery_common.copies import COPY_TAG, key_of
from kubemq_celery_common.messages import Message

from .channels import TOP_LEVEL, queue_channel

Envelope = dict[str, Any]

QUEUE = "queue"
PRIORITY = "priority"
#: The priority level to go to after a delay or a redelivery.
LEVEL = "kombu-level"
#: Unix times: the first as the producer gave it, and the others by the server's clock.
DUE = "kombu-due"
SENT = "kombu-sent"
EXPIRES = "kombu-expires"
#: Present once a message has been delivered: how many of its deliveries have failed.
FAILURES = "kombu-failures"
#: On dead letters.
DEAD_FROM = "kombu-dead-from"
DEAD_REASON = "kombu-dead-reason"
DEAD_AT = "kombu-dead-at"

#: On a ladder: the key that the message had on its first rung.
FIRST_KEY = "kombu-first-key"
#: On a journal's copy: the name by which its notes know it.
ENTRY = "kombu-entry"
#: The key of the reply queue or mailbox that a message on a shared channel is for.
TO = "kombu-to"
#: A header that repeats what Celery's first protocol has only in the body.
TASK_HEADER = "kombu-task"
#: A header on a retry: the error that led to it.
LAST_ERROR = "kombu-last-error"

#: A large message is sent with a spare tag, so that its copies fit any limit that it fits.
_SPARE, _LARGE = "kombu-spare", 32 * 2**10
_OF_ONE_COPY = frozenset({COPY_TAG, FIRST_KEY, ENTRY, _SPARE})

_ENCODER = json.JSONEncoder()


def dump(envelope: Envelope) -> bytes:
    text: str = _ENCODER.encode(envelope)
    return text.encode()


def load(body: bytes) -> Envelope | None:
    """Return the envelope, or None if the body is not one that Kombu can open."""
    try:
        envelope: Envelope = json.loads(body)
        properties = envelope["properties"]
        properties["delivery_info"] = {**(properties.get("delivery_info") or {})}
        envelope["headers"] = {**(envelope.get("headers") or {})}
        if not isinstance(envelope.get("content-type") or "", str):
            return None
        encoding = properties.get("body_encoding")
        if encoding == "base64":
            base64.b64decode(envelope["body"])
        elif encoding not in (None, "utf-8") or not isinstance(envelope["body"], str):
            return None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None
    return envelope


def task_of(envelope: Envelope, accept: Collection[object] = ()) -> Mapping[str, Any]:
    """Return a task's name, ID, ETA and expiry, or nothing for any other message.

    Celery's first protocol has them in the body. That is opened only if it is JSON, like the
    envelope, or of a type that the app is known to `accept`.
    """
    headers: dict[str, Any] = envelope["headers"]
    if "task" in headers:
        return headers
    if not envelope["properties"].get("correlation_id"):
        return {}
    fields = payload(envelope, [*accept, "application/json"]) or headers.get(TASK_HEADER)
    return fields if isinstance(fields, dict) and {"task", "id"} <= fields.keys() else {}


def task_header(task: Mapping[str, Any]) -> dict[str, str | None]:
    keys = ("task", "id", "eta", "expires")
    return {key: None if task.get(key) is None else str(task[key]) for key in keys}


def payload(envelope: Envelope, accept: Collection[object]) -> Any:
    """Return the decoded body, or None if it is of another content type or cannot be read."""
    try:
        body = envelope["body"]
        if envelope["properties"].get("body_encoding") == "base64":
            body = base64.b64decode(body)
        if "compression" in envelope["headers"]:
            body = compression.decompress(body, envelope["headers"]["compression"])
        kind, encoding = envelope.get("content-type"), envelope.get("content-encoding")
        return serialization.loads(body, kind, encoding, accept)
    except Exception:  # noqa: BLE001 - any codec may be named; its consumer will report it
        return None


def change_task(envelope: Envelope, accept: Collection[object], **fields: Any) -> bool:
    """Set a task's ETA or retries. Return False if they are in a body that may not be opened."""
    headers = envelope["headers"]
    if "task" in headers:
        headers.update(fields)
        return True
    if not isinstance(task := payload(envelope, accept), dict):
        return False
    serializer = serialization.registry.type_to_name[envelope["content-type"]]
    body = serialization.dumps(task | fields, serializer)[2]
    envelope["body"] = base64.b64encode(str_to_bytes(body)).decode()
    envelope["properties"]["body_encoding"] = "base64"
    headers.pop("compression", None)
    headers[TASK_HEADER] = task_header(task | fields)
    return True


def is_transient(envelope: Envelope) -> bool:
    return bool(envelope["properties"].get("delivery_mode") == 1)


def name_of(message: Message) -> str:
    """Return what a person would know a message by: its task's ID, or else its own."""
    envelope = load(message.body)
    return str((envelope and task_of(envelope).get("id")) or message.id)


def priority(envelope: Envelope) -> int:
    value = envelope["properties"].get("priority") or 0
    try:
        return max(int(value), 0)
    except (TypeError, ValueError):
        raise ValueError(f"A priority must be a whole number, not {value!r}") from None


def due(task: Mapping[str, Any]) -> float:
    """Return a task's ETA, or 0. Like Celery, it takes one with no time zone to be in UTC."""
    if not task.get("eta"):
        return 0.0
    try:
        eta = datetime.fromisoformat(str(task["eta"]).replace("Z", "+00:00"))
    except ValueError:
        return 0.0
    return (eta if eta.tzinfo else eta.replace(tzinfo=timezone.utc)).timestamp()


def time_to_live(envelope: Envelope, task: Mapping[str, Any]) -> float:
    expiration = envelope["properties"].get("expiration")
    # Celery copies a task's `expires` here, but a worker must see it to mark it REVOKED.
    return math.inf if expiration is None or task.get("expires") else float(expiration) / 1000


def number(message: Message, tag: str, default: float = 0.0) -> float:
    """Read a numeric tag. Anyone can write to a queue, so it may hold anything."""
    try:
        value = float(message.tags.get(tag, default))
    except ValueError:
        return default
    return value if math.isfinite(value) else default


def waiting_since(message: Message) -> float:
    """Return when a message was sent or fell due. Its stamp only tells when it last moved."""
    since = max(number(message, SENT, message.timestamp), number(message, DUE))
    return min(since, message.timestamp or since)


def expires_at(message: Message, queue_ttl: float) -> float:
    return min(number(message, EXPIRES, math.inf), waiting_since(message) + queue_ttl)


def ready_channel(queue: str, message: Message) -> str:
    """Return the channel of a queue on which a message waits once it is due."""
    return queue_channel(queue, min(max(int(number(message, LEVEL)), 0), TOP_LEVEL))


def first_key(message: Message) -> str:
    return message.tags.get(FIRST_KEY) or key_of(message)


def with_room(message: Message) -> Message:
    if len(message.body) > _LARGE:
        message.tags[_SPARE] = " " * 1024
    return message


def copy(message: Message) -> Message:
    """Return a message to send again, as a new one that has waited for as long."""
    tags = {key: value for key, value in message.tags.items() if key not in _OF_ONE_COPY}
    if message.timestamp and SENT not in tags:
        tags[SENT] = f"{message.timestamp:.3f}"
    return Message(message.channel, message.body, tags, message.metadata)


def redelivery(message: Message, *, failed: bool) -> Message:
    again = copy(message)
    again.tags[FAILURES] = str(int(number(message, FAILURES)) + failed)
    return again


def dead_letter(
    message: Message, channel: str, queue: str, reason: str, until: float, **details: object
) -> Message:
    """Mark a message with where it came from and why, in tags and in RabbitMQ's headers."""
    now, tags = time.time(), copy(message).tags
    for tag in (EXPIRES, FAILURES, SENT):
        tags.pop(tag, None)
    tags.update({DEAD_FROM: queue, DEAD_REASON: reason, DEAD_AT: f"{now:.3f}"})
    if until < math.inf:
        tags[EXPIRES] = f"{until:.3f}"
    body = message.body
    if envelope := load(body):
        death = {"queue": queue, "reason": reason, "time": int(now), "count": 1, **details}
        envelope["headers"]["x-death"] = [death]
        body = dump(envelope)
    return Message(channel, body, tags, message.metadata)


def is_lapsed_letter(message: Message, now: float) -> bool:
    return DEAD_REASON in message.tags and now > number(message, EXPIRES, math.inf)


def revived(letter: Message) -> Message:
    """Return a dead letter as a message for its first queue. Its ``x-death`` header stays."""
    message = copy(letter)
    for tag in (DEAD_FROM, DEAD_REASON, DEAD_AT, EXPIRES, SENT):
        message.tags.pop(tag, None)
    return message
