"""The upkeep that starts from a census of the server: renewal, and warnings of what goes wrong."""

import logging
from collections.abc import Callable, Iterator

from kubemq_celery_common.census import Census, take_census

from .._model import channels
from .._model.routing import QueueSpec
from .._store.queues import Queues
from .canary import REMEDY, look_at_canary
from .duty import Duty
from .losses import LossCheck
from .renewal import Renewal
from .stranding import StrandingCheck

logger = logging.getLogger(__name__)

_EVERY = 5.0
#: A census takes the server 20 to 40 µs for each channel, so this is about 500 times as long.
_PER_CHANNEL = 0.015
#: However long they take, there are this many in one retention.
_FEWEST = 8


class Checks:
    """Used by one duty. Make it before the consumer's first read, which would hide a loss."""

    def __init__(self, queues: Queues, idle_since: Callable[[], dict[str, float | None]]) -> None:
        self._queues, self._idle_since = queues, idle_since
        self._first_census = take_census(queues.client)
        self._losses = LossCheck(queues.registry)
        self._stranding = StrandingCheck(queues.client)
        self._renewal = Renewal(queues)
        self._channel_count = 0
        self._warned_of_canary = False

    def repeat(self, duty: Duty) -> None:
        if not self._queues.registry.follower().ready:
            duty.sleep(1)
            return
        self.report_first_census()
        pause = max(_EVERY, self._channel_count * _PER_CHANNEL)
        duty.sleep(min(pause, self._queues.settings.server_retention / _FEWEST))
        if not duty.stopping:
            self.run(duty)
            self._queues.client.can_manage()  # Found out now, it need not hold up a shutdown.

    def report_first_census(self) -> None:
        if self._first_census is not None:
            self._losses.run(self._first_census, self._all_channels())
            self._first_census = None

    def run(self, duty: Duty) -> None:
        known = self._queues.known()
        if (census := take_census(self._queues.client)) is None:
            self._renewal.run(duty, self._channels_in_use(known))
            return
        self._losses.run(census, self._all_channels())
        idle = self._idle_since().items()
        self._stranding.run({name: since for name, since in idle if since and census[name].waiting})
        waiting = [
            name for each in known for name in channels.lasting(each) if census[name].waiting
        ]
        self._channel_count = len(census)
        self._renewal.run(duty, waiting)
        self._check_canary(census)

    def _all_channels(self) -> set[str]:
        known = self._queues.known()
        names = (name for each in known for name in channels.lasting(each) + channels.rungs(each))
        return {*names, *self._idle_since()}

    def _channels_in_use(self, known: list[str]) -> Iterator[str]:
        """With no census to go by, a look at any other would create it."""
        for queue in known:
            yield from self._queues.ready_channels(QueueSpec(queue))

    def _check_canary(self, census: Census) -> None:
        if channels.CANARY in census or self._warned_of_canary:
            return
        if (canary := look_at_canary(self._queues)).gone_early:
            self._warned_of_canary = True
            logger.error(
                "KubeMQ deleted an idle channel within %d s, so it may delete waiting tasks "
                "before they are renewed. %s",
                canary.age,
                REMEDY,
            )
