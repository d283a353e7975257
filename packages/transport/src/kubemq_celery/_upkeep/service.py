"""The upkeep's threads. Whoever makes an `Upkeep` owns them, and must call `stop`."""

import time
from collections.abc import Callable
from typing import Protocol

from .._store.queues import Queues
from .delays import Mover
from .duty import Duty
from .losses import LossCheck
from .recovery import Recovery
from .stranding import StrandingCheck

_CHECK_EVERY = 5.0
#: The server scans all its channels for a check, and may spend this share of its time on that.
_SHARE = 1 / 500


class Consumer(Protocol):
    @property
    def lease_id(self) -> str: ...

    def idle_since(self) -> dict[str, float | None]: ...

    def follow_priorities(self) -> None: ...


class Upkeep:
    def __init__(
        self, queues: Queues, consumer: Consumer, on_death: Callable[[Exception], None]
    ) -> None:
        self._consumer = consumer
        self._recovery = Recovery(queues, lambda: consumer.lease_id)
        self._stranding = StrandingCheck(queues.client)
        self._losses = LossCheck(queues.client)
        self._next_check = 0.0
        self._mover = Mover(queues)
        self._duties = [
            Duty("recovery", self._look_around, on_death),
            Duty("delays", self._mover.tend, on_death),
        ]
        for duty in self._duties:
            duty.start()

    def stop(self) -> None:
        """Return once the page that each thread has in hand is settled."""
        for duty in self._duties:
            duty.interrupt()
        for duty in self._duties:
            duty.stop()
        self._mover.close()

    def _look_around(self, duty: Duty) -> None:
        self._consumer.follow_priorities()
        self._recovery.look(duty)
        if (started := time.monotonic()) >= self._next_check and not duty.stopping:
            idle_since = self._consumer.idle_since()
            self._losses.run(idle_since)
            self._stranding.run({channel: since for channel, since in idle_since.items() if since})
            self._next_check = started + max(_CHECK_EVERY, (time.monotonic() - started) / _SHARE)
