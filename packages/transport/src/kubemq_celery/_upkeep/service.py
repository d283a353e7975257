"""The upkeep's threads. Whoever starts an `Upkeep` owns them, and must call `stop`."""

from collections.abc import Callable
from typing import Protocol

from .._store.queues import Queues
from .checks import Checks
from .delays import Mover
from .duty import Duty
from .recovery import Recovery


class Consumer(Protocol):
    @property
    def lease_id(self) -> str: ...

    def idle_since(self) -> dict[str, float | None]: ...

    def follow_priorities(self) -> None: ...


class Upkeep:
    def __init__(self, queues: Queues, consumer: Consumer | None = None) -> None:
        self._client, self._consumer = queues.client, consumer
        self._recovery = Recovery(queues, lambda: consumer.lease_id if consumer else "")
        self._checks = Checks(queues, consumer.idle_since if consumer else dict)
        self._mover = Mover(queues)
        self._duties: list[Duty] = []

    def start(self, on_death: Callable[[Exception], None]) -> None:
        self._duties = [
            Duty("recovery", self._look_around, on_death),
            Duty("delays", self._mover.tend, on_death),
            Duty("checks", self._checks.repeat, on_death),
        ]
        for duty in self._duties:
            duty.start()

    def run_once(self) -> None:
        """Instead of `start`, do all that is due. If some of it fails, raise at the end."""
        duty = Duty("upkeep")
        try:
            self._checks.report_first_census()
            self._checks.run(duty)
            self._recovery.look(duty)
            while self._recovery.in_doubt and not duty.error:
                self._recovery.look(duty)
            now = self._client.now()
            while self._mover.tend(duty) < now and not duty.error:
                pass
        finally:
            self._mover.close()
        if duty.error:
            raise duty.error

    def stop(self) -> None:
        """Return once the page that each thread has in hand is settled."""
        for duty in self._duties:
            duty.interrupt()
        for duty in self._duties:
            duty.stop()
        self._mover.close()

    def _look_around(self, duty: Duty) -> None:
        if self._consumer:
            self._consumer.follow_priorities()
        self._recovery.look(duty)
