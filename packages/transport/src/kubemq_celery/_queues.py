"""Queues that are stored on the server: putting messages on them, sizing and purging them."""

import logging
import math
import time
from collections.abc import Iterable

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from . import _envelope as env
from . import _layout as layout
from ._ladder import Ladder
from ._paging import pages
from ._registry import Record, registry_of
from ._routing import QueueSpec
from ._settings import TransportSettings

logger = logging.getLogger(__name__)

_EVERYTHING = 2**31 - 1


class Queues:
    """It has no state of its own, so any thread may use it."""

    def __init__(self, settings: TransportSettings) -> None:
        self.settings = settings
        self.client = Client(settings)
        self.registry = registry_of(self.client)

    @property
    def ladder(self) -> Ladder:
        return Ladder.within(self.client.limits().delay, self.settings.server_retention)

    def with_priorities(self, queue: QueueSpec) -> QueueSpec:
        """Return a queue with the highest maximum priority that any process declared for it."""
        declared = [record.fields[0] for record in self.registry.find("priority", queue.name)]
        return queue._replace(max_priority=max([queue.max_priority, *declared]))

    def new_message(self, queue: QueueSpec, envelope: env.Envelope, body: bytes) -> Message:
        priority = env.priority(envelope)
        tags = {env.QUEUE: queue.name, env.PRIORITY: str(priority)}
        if priority:
            queue = queue if queue.max_priority else self.with_priorities(queue)
            if level := queue.level_of(priority):
                tags[env.LEVEL] = str(level)
        if due := env.due(envelope):
            tags[env.DUE] = f"{due:.3f}"
        default = self.settings.message_expiration or math.inf
        if (ttl := min(env.time_to_live(envelope), queue.ttl, default)) < math.inf:
            tags[env.EXPIRES] = f"{max(due, time.time()) + ttl:.3f}"
        return self.place(queue.name, Message("", body, tags))

    def place(self, queue: str, message: Message) -> Message:
        """Address a message to its priority level, or to wherever it must wait until due."""
        level = min(max(int(env.number(message, env.LEVEL)), 0), layout.TOP_LEVEL)
        message.channel = layout.queue_channel(queue, level)
        now = time.time()
        if (remaining := env.number(message, env.DUE) - now) >= 0.5:
            if (rung := self.ladder.rung_for(remaining)) is not None:
                self.registry.put(Record("delays", queue))
                message.channel = layout.delay_channel(queue, rung)
                return message
            # If that is a little early, Celery's own timer makes up the difference.
            message.delay = round(remaining)
        # Consumers enforce expiry. The server's own spares them the transfer, but it keeps no
        # dead letters.
        if env.EXPIRES in message.tags and not self.settings.dead_letter_queue:
            ttl = max(math.ceil(env.number(message, env.EXPIRES) - now - message.delay), 1)
            message.expiration = ttl if ttl <= self.client.limits().expiration else 0
        return message

    def resend(self, queue: str, message: Message) -> None:
        self.client.send(self.place(queue, message))

    def failed_too_often(self, queue: QueueSpec, message: Message) -> bool:
        # Celery's rpc:// backend requeues a reply each time that it reads a task's state.
        exempt = queue.temporary or queue.name == self.settings.dead_letter_queue
        limit = self.settings.max_receive_count
        return not exempt and 0 < limit <= env.number(message, env.FAILURES)

    def dead_letter(self, queue: str, message: Message, reason: str) -> bool:
        """Copy a message to the dead-letter queue. Return False if there is none to go to."""
        target = self.settings.dead_letter_queue
        if not target or layout.queue_channel(target) == layout.queue_channel(queue):
            return False
        self.client.send(env.dead_letter(message, layout.queue_channel(target), queue, reason))
        return True

    def set_aside(self, queue: str, message: Message) -> None:
        """Keep a body that is not a Kombu envelope, out of the consumers' way."""
        where = self.settings.dead_letter_queue
        if not self.dead_letter(queue, message, "unreadable"):
            where = layout.unreadable_channel(queue)
            self.client.send(env.dead_letter(message, where, queue, "unreadable"))
        logger.warning(
            "Moved a message that is not a Kombu envelope from %r to %r: %r",
            queue,
            where,
            message.body[:200],
        )

    def size(self, queue: QueueSpec) -> int:
        """Count the messages that wait for a consumer, on all priority levels."""
        return self.count(self.ready_channels(queue))

    def count(self, channels: dict[str, int | None]) -> int:
        """Add up a survey. Where the server could not tell, hold the messages for a second."""
        total = 0
        for channel, waiting in channels.items():
            if waiting is None:
                with self.client.downstream() as stream:
                    waiting = len(stream.get(channel, _EVERYTHING).messages)
            total += waiting
        return total

    def purge(self, queue: QueueSpec) -> int:
        """Remove the waiting messages, and the scheduled ones that are still on the ladder.

        The server's own purge takes a second, and also removes what is sent meanwhile.
        """
        removed = 0
        channels = self.ready_channels(queue) | self.delay_channels(queue.name)
        for channel, waiting in channels.items():
            with self.client.downstream() as stream:
                for page in pages(stream, channel, waiting):
                    stream.ack(page)
                    stream.confirm(page)
                    removed += len(page.messages)
        return removed

    def ready_channels(self, queue: QueueSpec) -> dict[str, int | None]:
        """Return the channels of a queue's levels that may have messages, highest first."""
        levels = range(layout.TOP_LEVEL, -1, -1)
        found = self.survey(layout.queue_channel(queue.name, level) for level in levels)
        for level in levels[:-1]:
            channel = layout.queue_channel(queue.name, level)
            if found.get(channel, 0) is None and level not in self.with_priorities(queue).levels:
                del found[channel]
        return found

    def delay_channels(self, queue: str) -> dict[str, int | None]:
        found = self.survey(layout.delay_channel(queue, rung) for rung in range(layout.RUNGS))
        if None in found.values() and not self.registry.find("delays", queue):
            return {}
        return found

    def survey(self, channels: Iterable[str]) -> dict[str, int | None]:
        """Return the depth of each channel that is not empty; None if the server cannot tell."""
        names = list(channels)
        depths = self.client.depths(names)
        waiting = {name: depths[name].waiting if name in depths else None for name in names}
        return {name: depth for name, depth in waiting.items() if depth != 0}
