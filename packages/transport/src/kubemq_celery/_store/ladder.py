"""A queue's delay channels, and the server's native delay. `_model.ladder` has the arithmetic."""

import bisect
import itertools
import time
from collections.abc import Container

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.channels import delay_channel
from .._model.ladder import EARLY_ENOUGH, Ladder
from .._model.records import Record
from .pager import Page
from .registry import Registry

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
        elif remaining > EARLY_ENOUGH:
            self._registry.put(Record("delays", queue))
            # Workers of release 0.1 do not tend the last rung, so only a mover sends to it.
            message.channel = delay_channel(queue, max(self.shape.rung_for(remaining) or 0, 0))
        return message

    def leaves_at(self, rung: int, message: Message) -> float:
        return self.shape.leaves_at(rung, message.timestamp, env.number(message, env.DUE))

    def move_down(self, queue: str, page: Page, leaving: Container[Message] = ()) -> None:
        """Have the server move each message of a page to where it now belongs."""
        shape, now = self.shape, self._client.now()

        def target(message: Message) -> str:
            rung = shape.rung_for(env.number(message, env.DUE) - now)
            return env.ready_channel(queue, message) if rung is None else delay_channel(queue, rung)

        moving = (each for each in page.messages if each not in leaving)
        for channel, messages in itertools.groupby(moving, target):
            page.move(list(messages), channel)


def _claim_native(seconds: float) -> bool:
    now = time.monotonic()
    del _native_ends[: bisect.bisect(_native_ends, now)]
    if len(_native_ends) >= _NATIVE_SHARE:
        return False
    bisect.insort(_native_ends, now + seconds)
    return True
