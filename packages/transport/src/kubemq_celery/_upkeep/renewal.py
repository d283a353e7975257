"""Keeping waiting messages ahead of the server's retention, by moving them to their own tail.

A round moves all that a channel had when the round began, so their order is kept. That moment is in
the registry, so whoever joins or resumes the round stops at the same message.
"""

from collections.abc import Iterable

from kubemq_celery_common import KubeMQError

from .._model import envelope as env
from .._model.records import Record
from .._store.pager import Page
from .._store.queues import Queues
from .._store.walk import oldest, walk
from .duty import Duty

#: A channel is renewed once its oldest message has used this share of the retention.
_SHARE = 1 / 3


class Renewal:
    """Used by one duty."""

    def __init__(self, queues: Queues) -> None:
        self._queues, self._client, self._registry = queues, queues.client, queues.registry
        self._lifetime = queues.settings.server_retention * _SHARE
        #: By the server's clock. Whatever arrives later is younger, so it cannot come sooner.
        self._due: dict[str, float] = {}

    def run(self, duty: Duty, waiting: Iterable[str]) -> None:
        """Look after the channels that may have messages."""
        now = self._client.now()
        self._due = {channel: due for channel, due in self._due.items() if due > now}
        for channel in waiting:
            if channel not in self._due and not duty.stopping:
                try:
                    self._look_at(duty, channel)
                except KubeMQError as error:
                    duty.report(error)

    def _look_at(self, duty: Duty, channel: str) -> None:
        head = oldest(self._client, channel)
        now = self._client.now()
        stored = head[0].timestamp if head else now
        if now - stored < self._lifetime:
            self._due[channel] = stored + self._lifetime
            return
        began = self._round(channel, stored, now)

        def move_old(page: Page) -> bool:
            old = [each for each in page.messages if each.timestamp <= began]
            page.ack([each for each in old if each.metadata == env.FILLER])
            page.move([each for each in old if each.metadata != env.FILLER], channel)
            return len(old) < len(page.messages)

        depth = self._queues.survey([channel]).get(channel, 0)
        for finished in walk(self._client, channel, depth, move_old):
            if finished or duty.stopping:
                break
        if not duty.stopping:
            rounds = self._registry.find("renewal", channel)
            self._registry.remove(*(each for each in rounds if each.fields[0] < began))

    def _round(self, channel: str, stored: float, now: float) -> float:
        """Return when the round began that is to move a message, and begin one if need be."""

        def open_rounds() -> list[float]:
            rounds = (each.fields[0] for each in self._registry.find("renewal", channel))
            return [began for began in rounds if stored <= began <= self._client.now()]

        self._registry.catch_up()
        if not open_rounds():
            self._registry.put(Record("renewal", channel, (now,)))
        return min(open_rounds(), default=now)
