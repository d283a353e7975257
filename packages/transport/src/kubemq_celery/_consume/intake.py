"""The one way in: messages of an open page are screened, moved, confirmed, and then delivered."""

import contextlib
import math
from collections.abc import Iterator

from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.journal import identity
from .._model.ladder import EARLY_ENOUGH
from .._model.routing import QueueSpec
from .._store.journal import Journal
from .._store.pager import Page
from .._store.queues import Queues
from .deliveries import Deliveries, Delivery
from .holder import LeaseHolder


class Intake:
    """Any thread may use it."""

    def __init__(self, queues: Queues, deliveries: Deliveries) -> None:
        self._queues, self._deliveries = queues, deliveries
        #: Set before the first journal is opened.
        self.holder: LeaseHolder | None = None

    def journal(self, queue: QueueSpec) -> Journal:
        """Open a queue's journal. Do so before the Get, as it may call the server."""
        assert self.holder
        return self.holder.lease.journal(queue.name)

    def admit(
        self, queue: QueueSpec, page: Page, journal: Journal | None, *, for_consumers: bool = True
    ) -> list[Delivery]:
        """Make deliveries of a page's messages. With no journal, they are acked instead."""
        deliveries = self._screen_page(queue, page, journal, for_consumers)
        kept = [each.message for each in deliveries]
        if journal and self.holder:
            self.holder.require()
        self._deliveries.expect(deliveries)
        try:
            page.move(kept, journal.channel) if journal else page.ack(kept)
            page.confirm()
        except BaseException:
            if journal:
                self._deliveries.abandon(deliveries)
            else:  # They may be gone from the queue, and twice is better than never.
                self._deliveries.arrive(deliveries, for_consumers=True)
            raise
        self._deliveries.arrive(deliveries, for_consumers=for_consumers)
        return deliveries

    @contextlib.contextmanager
    def offer(self, queue: QueueSpec, page: Page, journal: Journal | None) -> Iterator[None]:
        """The shortcut: within the block, deliver straight from the page.

        Afterwards, what was settled is acked, what was only delivered is moved, and the rest is
        left in the page. If the process dies first, the queue still has them all.
        """
        offered = self._screen_page(queue, page, journal, True)
        self._deliveries.offer(offered)
        try:
            yield
        finally:
            unsettled, confirmed = self._deliveries.recall(), False
            try:
                moving = [each for each in unsettled if journal]
                page.ack([e.message for e in offered if e.delivered and e not in moving])
                if moving and journal and self.holder:
                    self.holder.require()
                    page.move([each.message for each in moving], journal.channel)
                page.finish()
                confirmed = True
            finally:
                self._deliveries.secured(unsettled, confirmed=confirmed)

    def _screen_page(
        self, queue: QueueSpec, page: Page, journal: Journal | None, prefetched: bool
    ) -> list[Delivery]:
        deliveries = []
        for message in page.messages:
            if envelope := self._screen(queue, message):
                key = identity(message) if journal else ""
                deliveries.append(Delivery(queue, message, envelope, key, prefetched and bool(key)))
            else:
                page.ack([message])
        return deliveries

    def _screen(self, queue: QueueSpec, message: Message) -> env.Envelope | None:
        """Return a message's envelope, or else put a copy where the message belongs instead."""
        queues, now = self._queues, self._queues.client.now()
        if message.metadata == env.FILLER:
            return None
        if (envelope := env.load(message.body)) is None:
            queues.set_aside(queue.name, message)
        elif now > min(
            env.number(message, env.EXPIRES, math.inf), env.waiting_since(message) + queue.ttl
        ):
            queues.dead_letter(queue.name, message, "expired")
        elif queues.settings.failed_too_often(queue, message):
            queues.dead_letter(queue.name, message, "max_receive_count")
        elif (due := _due(message, envelope)) > now + EARLY_ENOUGH:
            early = env.copy(message)
            early.tags[env.DUE] = f"{due:.3f}"
            queues.resend(queue.name, early)
        else:
            envelope["properties"]["delivery_info"]["redelivered"] = env.FAILURES in message.tags
            return envelope
        return None


def _due(message: Message, envelope: env.Envelope) -> float:
    """Go by the tag, as the ladder does. Another package's producer sends none."""
    return env.number(message, env.DUE) or env.due(env.task_of(envelope))
