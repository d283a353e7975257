"""What moving time must do for the Celery transport, whose workers would need real time for it.

It goes by what is on the wire: the transport's tags, channel names and client IDs.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable

from kubemq.grpc import kubemq_pb2 as pb

from .._real_time import wall_ns
from .clock import SECOND
from .events import Events
from .queues import Queues, copy

_DUE, _EXPIRES = "kombu-due", "kombu-expires"
_RUNG = re.compile(r"(?P<namespace>ns\.[^.]+\.)?kombu\.delay\.(?P<queue>.+)\.(\d|last)")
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
            # Its time to live starts when the producer took it to be due.
            lifetime = expires - max(eta, now + max(eta - wall_ns() / SECOND, 0))
            message.Tags[_EXPIRES] = f"{max(due, now) + lifetime:.3f}"


def release_due(queues: Queues, now: float) -> tuple[bool, float]:
    """Put each task that is due on its queue.

    Return whether there was any, and when the next one is due. A task that a worker is holding, to
    move it, stays where it is, and counts.
    """
    waiting: list[tuple[pb.QueueMessage, re.Match[str] | None]]
    waiting = [(message, None) for message in queues.delays.messages()]
    for name, queue in queues.channels.items():
        if match := _RUNG.fullmatch(name):
            waiting += [(message, match) for message in queue.messages.values()]
    found = False
    for message, rung in sorted(waiting, key=lambda each: _number(each[0], _DUE)):
        if (due := _number(message, _DUE)) > now:
            return found, due
        found = True
        if not rung:  # The server's delay is in whole seconds, so it can end a little late.
            queues.delays.end(message)
        elif queues.channels[rung.string].withdraw(message.Attributes.Sequence):
            moved, level = copy(message), message.Tags.get("kombu-level")
            target = f"kombu.priority.{rung['queue']}.{level}" if level else rung["queue"]
            moved.Channel = (rung["namespace"] or "") + target
            queues.send(moved)
    return found, math.inf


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
                elif not _RUNG.fullmatch(name):
                    stamps.Timestamp += span  # Or workers would send the task again, to save it.
    for name, log in events.logs.items():
        if name.endswith("kombu.registry"):
            for event in log.events:
                event.Timestamp += span
