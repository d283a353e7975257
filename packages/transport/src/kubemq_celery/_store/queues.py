"""Queues that are stored on the server: which channels they have, and putting messages on them."""

import logging
import math
import time
from collections.abc import Iterable

from kubemq_celery_common.client import Client
from kubemq_celery_common.dropped import UNIQUE_HEADER, announce_dropped
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.messages import Message

from .._model import channels
from .._model import envelope as env
from .._model.records import queue_record
from .._model.routing import QueueSpec
from .._model.settings import TransportSettings
from .._registry.registry import registry_of
from .ladder import Ladders

logger = logging.getLogger(__name__)


class Queues:
    """One connection's view of the server. Any thread may use it."""

    def __init__(self, settings: TransportSettings) -> None:
        self.settings = settings
        self.client = Client(settings)
        self.registry = registry_of(self.client)
        self.ladders = Ladders(self.client, self.registry)

    # Which there are

    def known(self) -> list[str]:
        """Return the queues that any process has declared or sent tasks to, if not temporary."""
        names = {each.subject for each in self.registry.all("queue") if each.lasting}
        names.update(each.fields[-1] for each in self.registry.all("binding") if each.lasting)
        names.update(self.with_ladders())
        return sorted(filter(None, names))

    def with_ladders(self) -> set[str]:
        """Return the queues that may have scheduled tasks."""
        used = {each.subject for each in self.registry.all("uses") if self.rungs(each.subject)}
        return used.union(each.subject for each in self.registry.all("delays"))

    def with_priorities(self, queue: QueueSpec) -> QueueSpec:
        """Return a queue with the highest maximum priority that any process declared for it."""
        declared = [each.fields[0] for each in self.registry.find("priority", queue.name)]
        return queue._replace(max_priority=max([queue.max_priority, *declared]))

    def levels(self, queue: QueueSpec) -> list[str]:
        """Return the channels on which a queue's messages wait, in the order they are read."""
        found = self.with_priorities(queue).channels
        if len(found) == 1 and channels.front_channel(queue.name) in self._used_by(queue.name):
            found.append(channels.front_channel(queue.name))
        return found[::-1]

    def rungs(self, queue: str) -> dict[str, int]:
        """Return the delay channels that a queue uses, with their numbers, from the top."""
        used, may_use_any = self._used_by(queue), self.registry.find("delays", queue)
        numbered = reversed(list(enumerate(channels.rungs(queue), channels.LAST_RUNG)))
        return {channel: rung for rung, channel in numbered if may_use_any or channel in used}

    def _used_by(self, queue: str) -> set[str]:
        return {each.fields[0] for each in self.registry.find("uses", queue)}

    # Sending

    def send(self, messages: Iterable[Message]) -> None:
        """Store messages in order, each on its channel or on the one that stands in for that."""
        located = list(messages)
        for each in located:
            each.channel = self.registry.locate(each.channel)
        self.client.send_copies(located)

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
        task = env.task_of(envelope)
        if task and not queue.temporary:
            self.registry.offer(queue_record(queue.name))  # So that any worker renews the task.
        if due := env.due(task):
            tags[env.DUE] = f"{due:.3f}"
        # Consumers enforce expiry. The server's own could remove a message between a peek and
        # its take, which would then remove one that nobody has copied.
        default = self.settings.message_expiration or math.inf
        if (ttl := min(env.time_to_live(envelope, task), queue.ttl, default)) < math.inf:
            tags[env.EXPIRES] = (
                f"{max(due, self.client.now() + max(due - time.time(), 0)) + ttl:.3f}"
            )
        return self.ladders.place(queue.name, env.with_room(Message("", body, tags)), time.time())

    def placed(self, queue: str, message: Message) -> Message:
        """Address a message that is to be sent again."""
        return self.ladders.place(queue, message, self.client.now())

    def dead_letter(self, queue: str, message: Message, reason: str, **details: object) -> bool:
        """Copy a message to the dead-letter queue. Return False if it is not to be kept."""
        self.dropped(message)
        target = self.settings.dead_letters
        # The default queue is for what went wrong. These are what the sender asked for.
        if reason in ("expired", "unroutable") and not self.settings.dead_letter_queue:
            return False
        if (channel := channels.queue_channel(target)) == channels.queue_channel(queue):
            return False
        self.registry.offer(queue_record(target))
        until = self.client.now() + self.settings.dead_letter_lifetime
        self.send([env.dead_letter(message, channel, queue, reason, until, **details)])
        return True

    def dropped(self, message: Message) -> None:
        """Free the key of a unique task that leaves its queue without having run to its end."""
        if UNIQUE_HEADER.encode() in message.body and (envelope := env.load(message.body)):
            announce_dropped(envelope["headers"])

    def set_aside(self, queue: str, message: Message) -> None:
        """Keep a body that is not a Kombu envelope, out of the consumers' way."""
        kept = self.dead_letter(queue, message, "unreadable")
        logger.warning(
            "A message of %r is not a Kombu envelope, and is %s: %r",
            queue,
            "now a dead letter" if kept else "dropped",
            message.body[:200],
        )
