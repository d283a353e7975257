"""The upkeep's threads. Whoever makes an `Upkeep` owns them, and must call `stop`."""

from collections.abc import Callable
from typing import Protocol

from .._store.queues import Queues
from .delays import Mover
from .duty import Duty
from .recovery import Recovery
from .stranding import StrandingCheck


class Consumer(Protocol):
    @property
    def lease_id(self) -> str: ...

    def idle_since(self) -> dict[str, float]: ...

    def follow_priorities(self) -> None: ...


class Upkeep:
    def __init__(
        self, queues: Queues, consumer: Consumer, on_death: Callable[[Exception], None]
    ) -> None:
        self._consumer = consumer
        self._recovery = Recovery(queues, lambda: consumer.lease_id)
        self._stranding = StrandingCheck(queues.client)
        self._duties = [
            Duty("recovery", self._look_around, on_death),
            Duty("delays", Mover(queues).tend, on_death),
        ]
        for duty in self._duties:
            duty.start()

    def stop(self) -> None:
        """Return once the page that each thread has in hand is settled."""
        for duty in self._duties:
            duty.interrupt()
        for duty in self._duties:
            duty.stop()

    def _look_around(self, duty: Duty) -> None:
        self._consumer.follow_priorities()
        self._stranding.run(self._consumer.idle_since())
        self._recovery.look(duty)
