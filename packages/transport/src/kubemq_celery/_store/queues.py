"""Queues that are stored on the server: putting messages on them, sizing and purging them."""

import logging
import math
import time
from collections.abc import Iterable

from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.messages import Message

from .._model import channels
from .._model import envelope as env
from .._model.records import queue_record
from .._model.routing import QueueSpec
from .._model.settings import TransportSettings
from .ladder import Ladders
from .pager import Page
from .registry import registry_of
from .walk import count_by_holding, walk

logger = logging.getLogger(__name__)

#: How many messages each channel has, leaving out the empty. None if the server cannot tell.
Survey = dict[str, int | None]


class Queues:
    """One connection's view of the server. Any thread may use it."""

    def __init__(self, settings: TransportSettings) -> None:
        self.settings = settings
        self.client = Client(settings)
        self.registry = registry_of(self.client)
        self.ladders = Ladders(self.client, self.registry)
        self._existing: set[str] = set()

    # Sending

    def with_priorities(self, queue: QueueSpec, *, wait: bool = True) -> QueueSpec:
        """Return a queue with the highest maximum priority that any process declared for it."""
        declared = [
            each.fields[0] for each in self.registry.find("priority", queue.name, wait=wait)
        ]
        return queue._replace(max_priority=max([queue.max_priority, *declared]))

    def new_message(self, queue: QueueSpec, envelope: env.Envelope, body: bytes) -> Message:
        priority = env.priority(envelope)
        tags = {env.QUEUE: queue.name, env.PRIORITY: str(priority)}
        tags[env.SENT] = f"{self.client.now():.3f}"
        if priority:
            queue = queue if queue.max_priority else self.with_priorities(queue)
            if level := queue.level_of(priority):
                tags[env.LEVEL] = str(level)
            elif not queue.temporary:
                warn_once(
                    f"Priorities do not order the queue {queue.name!r}. For that, set "
                    "task_queue_max_priority or its x-max-priority; the highest then runs first."
                )
        task = env.task_of(envelope, own=True)
        if task and not queue.temporary:
            self.registry.offer(queue_record(queue.name))  # So that any worker renews the task.
        if due := env.due(task):
            tags[env.DUE] = f"{due:.3f}"
        default = self.settings.message_expiration or math.inf
        if (ttl := min(env.time_to_live(envelope, task), queue.ttl, default)) < math.inf:
            tags[env.EXPIRES] = (
                f"{max(due, self.client.now() + max(due - time.time(), 0)) + ttl:.3f}"
            )
        message = self.ladders.place(queue.name, Message("", body, tags), time.time())
        # Consumers enforce expiry. The server's own spares them the transfer, but it keeps no
        # dead letters, and starts again with each move.
        if ttl < math.inf and not (due or self.settings.dead_letter_queue):
            seconds = max(math.ceil(ttl), 1)
            message.expiration = seconds if seconds <= self.client.limits().expiration else 0
        return message

    def resend(self, queue: str, message: Message) -> None:
        self.client.send(self.ladders.place(queue, message, self.client.now()))

    def dead_letter(self, queue: str, message: Message, reason: str) -> bool:
        """Copy a message to the dead-letter queue. Return False if there is none to go to."""
        target = self.settings.dead_letter_queue
        if not target or channels.queue_channel(target) == channels.queue_channel(queue):
            return False
        self.registry.offer(queue_record(target))
        self.client.send(env.dead_letter(message, channels.queue_channel(target), queue, reason))
        return True

    def set_aside(self, queue: str, message: Message) -> None:
        """Keep a body that is not a Kombu envelope, out of the consumers' way."""
        where = self.settings.dead_letter_queue
        if not self.dead_letter(queue, message, "unreadable"):
            where = channels.unreadable_channel(queue)
            self.client.send(env.dead_letter(message, where, queue, "unreadable"))
        logger.warning(
            "Moved a message that is not a Kombu envelope from %r to %r: %r",
            queue,
            where,
            message.body[:200],
        )

    def purge(self, queue: QueueSpec) -> int:
        """Remove the waiting messages, and the scheduled ones that are on the ladder.

        The server's own purge takes a second, and also removes what is sent meanwhile.
        """
        found = self.ready_channels(queue) | self.delay_channels(queue.name)

        def remove(page: Page) -> int:
            page.ack(page.messages)
            return len(page.messages)

        return sum(sum(walk(self.client, *each, remove)) for each in found.items())

    # Counting

    def known(self) -> list[str]:
        """Return the queues that any process has declared or sent tasks to, if not temporary."""
        names = {each.subject for each in self.registry.all("queue") if each.lasting}
        names.update(each.fields[-1] for each in self.registry.all("binding") if each.lasting)
        names.update(each.subject for each in self.registry.all("delays"))
        return sorted(filter(None, {*names, self.settings.dead_letter_queue}))

    def exists(self, queue: str) -> bool:
        """Whether any process has declared a queue, or sent to it."""
        own = channels.queue_channel(queue)
        if (depth := self.client.depths([own]).get(own)) is None or depth.last_sequence:
            return True
        self.registry.catch_up()
        bound = (each.fields[-1] for each in self.registry.all("binding"))
        return bool(
            self.registry.find("queue", queue) or queue in bound or self.size(QueueSpec(queue))
        )

    def size(self, queue: QueueSpec) -> int:
        """Count the messages that wait for a consumer, on all priority levels."""
        return self.count(self.ready_channels(queue))

    def count(self, found: Survey) -> int:
        return sum(depth or count_by_holding(self.client, name) for name, depth in found.items())

    def ready_channels(self, queue: QueueSpec) -> Survey:
        """Return the channels of a queue's levels that may have messages, highest first."""
        levels = range(channels.TOP_LEVEL, -1, -1)
        names = [channels.queue_channel(queue.name, level) for level in levels]
        found = self.survey(names)
        if found.get(own := names[-1]) and own not in self._existing:
            # That depth may be of a channel whose name the server trims to the same. A peek makes
            # sure that this one exists, and then the server reports both.
            self.client.watch(own, 1).result()
            self._existing.add(own)
            found = self.survey(names)
        for level, channel in zip(levels[:-1], names, strict=False):
            if found.get(channel, 0) is None and level not in self.with_priorities(queue).levels:
                del found[channel]
        return found

    def delay_channels(self, queue: str) -> Survey:
        found = self.survey(channels.rungs(queue))
        if None in found.values() and not self.registry.find("delays", queue):
            return {}
        return found

    def survey(self, names: Iterable[str]) -> Survey:
        asked = list(names)
        depths = self.client.depths(asked)
        waiting = {name: depths[name].waiting if name in depths else None for name in asked}
        return {name: depth for name, depth in waiting.items() if depth != 0}
