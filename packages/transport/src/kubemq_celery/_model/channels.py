"""Where things are kept on the server. Stored messages depend on these names."""

import functools

from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.names import channel_name, sanitize_queue_name

REGISTRY = "kombu.registry"
CHECKPOINT = "kombu.registry.checkpoint"
#: The event channel on which maintenance tells producers that it is running.
BULLETIN = "kombu.bulletin"
DEAD_LETTERS = "kombu.dead-letters"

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


def front_channel(queue: str) -> str:
    """Return the channel that is read first, on a queue with no priorities."""
    return queue_channel(queue, 1)


def stand_in_channel(channel: str, number: int) -> str:
    return channel_name(f"kombu.forward.{channel}.{number}")


def seat_channel(seat: int) -> str:
    """Return the event channel on which the process in a seat is reached."""
    return f"kombu.seat.{seat}"


def journal_channel(seat: int) -> str:
    return f"kombu.journal.{seat}"


def replies_channel(seat: int) -> str:
    return f"kombu.replies.{seat}"


def is_replies_channel(channel: str) -> bool:
    return channel.startswith("kombu.replies.")


def earlier_journal_channel(queue: str, lease: str) -> str:
    return _own("journal", queue, lease)


def earlier_unreadable_channel(queue: str) -> str:
    return _own("aside", queue, "unreadable")


def mailbox_channel(exchange: str) -> str:
    """All replies share one channel, as the server keeps metrics for every name for good."""
    return sanitize_queue_name(exchange)


def seat_of(address: str) -> int:
    """An address is ``SEAT.PROCESS.CONNECTION``."""
    seat = address.partition(".")[0]
    return int(seat) if seat.isdecimal() and len(seat) < 10 else 0


def event_channel(exchange: str, pattern: str) -> str:
    """Listeners on a fanout exchange share a channel; on a topic, those with one pattern do."""
    channel = sanitize_queue_name(exchange)
    return channel_name(f"kombu.topic.{channel}.{pattern}") if pattern else channel


def _own(kind: str, queue: str, suffix: object) -> str:
    return channel_name(f"kombu.{kind}.{sanitize_queue_name(queue)}.{suffix}")


@functools.lru_cache(maxsize=4096)
def _names_on(channel: str) -> set[str]:
    return set()
