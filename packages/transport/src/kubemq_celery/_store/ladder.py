"""A queue's delay channels, and the server's native delay. `_model.ladder` has the arithmetic."""

import bisect
import time

from kubemq_celery_common.client import Client
from kubemq_celery_common.copies import moved
from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.channels import delay_channel
from .._model.ladder import Ladder
from .._model.records import Record
from .._registry.registry import Registry

#: A process leaves the rest of the server's 1024 native delays to others.
_NATIVE_SHARE = 256

#: When each native delay that this process has sent ends. Threads may miscount by one or two.
_native_ends: list[float] = []


class Ladders:
    """Any thread may use it."""

    def __init__(self, client: Client, registry: Registry) -> None:
        self._client, self._registry = client, registry

    @property
    def shape(self) -> Ladder:
        return Ladder.within(self._client.limits().delay, self._client.settings.server_retention)

    def place(self, queue: str, message: Message, now: float) -> Message:
        """Address a message to its priority level, or to wherever it must wait until due."""
        message.channel = env.ready_channel(queue, message)
        if (remaining := env.number(message, env.DUE) - now) < 0.5:
            return message
        if self.shape.fits_native(remaining) and _claim_native(remaining):
            # If that is a little early, Celery's own timer makes up the difference.
            message.delay = round(remaining)
        elif (rung := self.shape.rung_for(remaining)) is not None:
            message.channel = self._use(queue, rung)
        return message

    def moved_down(self, queue: str, messages: list[Message]) -> list[Message]:
        """Return copies of a rung's messages, each for the channel where it now belongs."""
        shape, now = self.shape, self._client.now()
        rungs = [shape.rung_for(env.number(each, env.DUE) - now) for each in messages]
        channels = {rung: self._use(queue, rung) for rung in set(rungs) if rung is not None}
        return [
            _arrived(each, queue) if rung is None else _stepped(each, channels[rung])
            for each, rung in zip(messages, rungs, strict=True)
        ]

    def _use(self, queue: str, rung: int) -> str:
        """The scheduler looks only at the rungs that are on record, as a look makes a channel."""
        self._registry.put(Record("uses", queue, (channel := delay_channel(queue, rung),)))
        return channel


def _stepped(message: Message, rung: str) -> Message:
    copy = moved(message, rung)
    copy.tags[env.FIRST_KEY] = env.first_key(message)
    return copy


def _arrived(message: Message, queue: str) -> Message:
    """Two movers can send a message down by different rungs, and it must still have one key."""
    copy = moved(message, env.ready_channel(queue, message), env.first_key(message))
    copy.tags.pop(env.FIRST_KEY, None)
    return copy


def _claim_native(seconds: float) -> bool:
    now = time.monotonic()
    del _native_ends[: bisect.bisect(_native_ends, now)]
    if len(_native_ends) >= _NATIVE_SHARE:
        return False
    bisect.insort(_native_ends, now + seconds)
    return True
