"""Where things are kept on the server. Stored messages depend on these names."""

import functools

from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.names import channel_name, sanitize_queue_name

REGISTRY = "kombu.registry"
CHECKPOINT = "kombu.registry.checkpoint"
CANARY = "kombu.probe.idle"
#: The names of two turns: to watch every ladder for a while, and to read a page of any rung.
ALL_LADDERS, ALL_RUNGS = "kombu.delay", "kombu.rungs"

#: Priority levels run from 0, which is the queue's own channel, to this.
TOP_LEVEL = 10
#: A queue's delay channels have this many numbers, and below those comes the last rung.
RUNGS, LAST_RUNG = 7, -1


@functools.lru_cache(maxsize=4096)
def queue_channel(queue: str, level: int = 0) -> str:
    if level:
        return _own("priority", queue, level)
    channel = sanitize_queue_name(queue)
    names = _names_on(channel)
    names.add(queue)
    if len(names) > 1:
        warn_once(f"The queues {sorted(names)} are one queue on KubeMQ, named {channel!r}.")
    return channel


@functools.lru_cache(maxsize=4096)
def delay_channel(queue: str, rung: int) -> str:
    return _own("delay", queue, "last" if rung == LAST_RUNG else rung)


@functools.lru_cache(maxsize=4096)
def levels(queue: str) -> tuple[str, ...]:
    """Return the channels of all priority levels that a queue can have, lowest first."""
    return tuple(queue_channel(queue, level) for level in range(TOP_LEVEL + 1))


@functools.lru_cache(maxsize=4096)
def rungs(queue: str) -> tuple[str, ...]:
    """Return a queue's delay channels, from the last rung up."""
    return tuple(delay_channel(queue, rung) for rung in range(LAST_RUNG, RUNGS))


@functools.lru_cache(maxsize=4096)
def lasting(queue: str) -> tuple[str, ...]:
    """Return the channels of a queue on which a message may stay for any length of time."""
    return (*levels(queue), unreadable_channel(queue))


def is_rung(channel: str) -> bool:
    return channel.startswith("kombu.delay.")


def journal_channel(queue: str, lease: str) -> str:
    return _own("journal", queue, lease)


def unreadable_channel(queue: str) -> str:
    return _own("aside", queue, "unreadable")


def lock_channel(lease: str) -> str:
    return f"kombu.lease.{lease}"


def turn_channel(channel: str, server_started: int) -> str:
    return channel_name(f"kombu.turn.{channel}.{server_started}")


def mailbox_channel(exchange: str, routing_key: str) -> str:
    return sanitize_queue_name(f"{exchange}.{routing_key}")


def event_channel(exchange: str, pattern: str) -> str:
    """Listeners on a fanout exchange share a channel; on a topic, those with one pattern do."""
    channel = sanitize_queue_name(exchange)
    return channel_name(f"kombu.topic.{channel}.{pattern}") if pattern else channel


def _own(kind: str, queue: str, suffix: object) -> str:
    return channel_name(f"kombu.{kind}.{sanitize_queue_name(queue)}.{suffix}")


@functools.lru_cache(maxsize=4096)
def _names_on(channel: str) -> set[str]:
    return set()
