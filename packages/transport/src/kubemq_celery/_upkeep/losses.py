"""Finding that the server's store has deleted messages before anyone had read them.

The evidence is in a channel's counts, and only until its next read. So the first look is taken
before a consumer starts, and what is found is put in the registry for others to see.
"""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from kubemq_celery_common.census import Census, take_census
from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.records import Record
from .._model.routing import QueueSpec
from .._store.pager import Page
from .._store.queues import Queues
from .._store.registry import Registry
from .._store.walk import walk

logger = logging.getLogger(__name__)


class Loss(NamedTuple):
    channel: str
    messages: int
    #: Whether nothing at all was left, as only age can bring about.
    total: bool

    @property
    def remedy(self) -> str:
        aged = "with nothing to renew them: keep a worker or `celery kubemq upkeep` running"
        if self.total:
            return f"They outlasted its STORE_MAX_RETENTION {aged}, and check server_retention."
        return (
            "Either the queue passed its STORE_MAX_MESSAGES or STORE_MAX_QUEUE_SIZE: unset those. "
            f"Or they outlasted its STORE_MAX_RETENTION {aged}."
        )


def uncover(server: Queues, queues: Iterable[QueueSpec]) -> None:
    """Put on record the losses of channels whose messages have all aged out.

    The server does not report on such a channel until it has a message again, so it gets a filler.
    """
    client, channels = server.client, (name for queue in queues for name in queue.channels)
    before = take_census(client)
    hidden = [channel for channel in channels if before is not None and channel not in before]
    for channel in hidden:
        client.send(Message(channel, b"", metadata=env.FILLER))
    if not hidden or (census := take_census(client)) is None:
        return

    def drop_filler(page: Page) -> None:
        page.ack([each for each in page.messages if each.metadata == env.FILLER])

    for channel in hidden:
        if dropped := census[channel].dropped:
            server.registry.put(Record("loss", channel, (dropped, True)))
        if census[channel].waiting:
            list(walk(client, channel, 1, drop_filler))


def losses(census: Census, channels: Iterable[str], registry: Registry) -> list[Loss]:
    """Return the loss that each channel shows, or else the last on record."""
    found = {}
    for record, _ in sorted(registry.all("loss").items(), key=lambda item: item[1]):
        found[record.subject] = Loss(record.subject, *record.fields)
    for channel in channels:
        if (holding := census[channel]).dropped:
            loss = Loss(channel, holding.dropped, holding.first_sequence == holding.last_sequence)
            # A queue that goes on overflowing must not fill the registry.
            if channel not in found or loss.messages >= 2 * found[channel].messages:
                registry.put(Record("loss", channel, loss[1:]))
            found[channel] = loss
    return list(found.values())


class LossCheck:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._warned: set[Loss] = set()

    def run(self, census: Census, channels: Iterable[str]) -> None:
        found = set(losses(census, channels, self._registry))
        for loss in found - self._warned:
            logger.warning(
                "KubeMQ deleted at least %d unread message(s) of %r. %s",
                loss.messages,
                loss.channel,
                loss.remedy,
            )
        self._warned = found
