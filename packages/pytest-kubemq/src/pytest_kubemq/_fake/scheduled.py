"""What moving time must know of the Celery transport: when its tasks are due, and what is its.

It goes by what is on the wire: the transport's tags, channel names and client IDs. The transport's
own scheduler moves the tasks.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from kubemq.grpc import kubemq_pb2 as pb

from .clock import SECOND
from .events import Events
from .queues import Queues

_DUE, _EXPIRES = "kombu-due", "kombu-expires"
_DELAY_CHANNEL = re.compile(r"(?:ns\.(?P<namespace>[^.]+)\.)?kombu\.(forward\.kombu\.)?delay\.")
_CELERY_CLIENT = re.compile(r".*-queues-[0-9a-f]{8}")


def _number(message: pb.QueueMessage, tag: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(message.Tags.get(tag, ""))):
            return value
    return math.inf


def retime(
    message: pb.QueueMessage, translate: Callable[[str, float], float | None], now: float
) -> None:
    """Put a new task's times on the broker's clock. `translate` takes its ID and its ETA."""
    if (eta := _number(message, _DUE)) == math.inf:
        return
    try:
        task_id = json.loads(message.Body)["properties"]["correlation_id"]
    except (ValueError, LookupError, TypeError):
        return
    if (due := translate(str(task_id), eta)) not in (None, eta):
        message.Tags[_DUE] = f"{due:.3f}"
        if (expires := _number(message, _EXPIRES)) < math.inf:
            # The producer counted its time to live from the latest of these.
            lifetime = expires - max(eta, due, now)
            message.Tags[_EXPIRES] = f"{max(due, now) + lifetime:.3f}"


class Due(NamedTuple):
    #: Whether a task that was due has just left the server's own delay.
    released: bool
    #: The namespaces in which a task that is due still waits for the scheduler.
    namespaces: set[str]
    #: When the next task is due, of those that are not yet.
    soonest: float


def end_due_delays(queues: Queues, now: float) -> Due:
    """The server's delay is in whole seconds, so it can outlast a task's ETA a little."""
    released, namespaces, soonest = False, set(), math.inf
    for message in queues.delays.messages():
        if (due := _number(message, _DUE)) > now:
            soonest = min(soonest, due)
        else:
            queues.delays.end(message)
            released = True
    for name, queue in queues.channels.items():
        if match := _DELAY_CHANNEL.match(name):
            for message in queue.messages.values():
                if (due := _number(message, _DUE)) > now:
                    soonest = min(soonest, due)
                else:
                    namespaces.add(match["namespace"] or "")
    return Due(released, namespaces, soonest)


def keep_young(queues: Queues, events: Events, seconds: float, since: float) -> None:
    """Keep the next `seconds` from ageing Celery's channels, unless the test has set an age.

    A result that was stored after `since` also expires that much later, as nobody has read it yet.
    """
    if {"retention_seconds", "max_inactive_seconds"} & set(queues.settings.changed()):
        return
    span = int(seconds * SECOND)
    for name, queue in queues.channels.items():
        if any(map(_CELERY_CLIENT.fullmatch, queue.writers)):
            queue.spare(span)
            for message in queue.messages.values():
                stamps = message.Attributes
                if "queue" not in message.Tags:
                    if stamps.ExpirationAt and stamps.Timestamp > since * SECOND:
                        stamps.ExpirationAt += span
                elif not _DELAY_CHANNEL.match(name):
                    stamps.Timestamp += span  # Or workers would send the task again, to save it.
    for name, log in events.logs.items():
        if name.endswith("kombu.registry"):
            for event in log.events:
                event.Timestamp += span
