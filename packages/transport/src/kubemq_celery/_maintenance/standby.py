"""What any process that keeps running does beside its own work, producers included.

It listens to the leader's bulletins, which say where forwarded queues are. If none comes for long,
no worker is running, and it does what is due itself, so that the server deletes nothing.

A process has one standby for each server, which ends once that is out of reach and no longer used.
"""

import atexit
import contextlib
import json
import os
import random
import time
import weakref

from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.events import Subscription
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings
from kubemq_celery_common.timings import timings

from .._model.channels import BULLETIN
from .._registry.duty import Duty
from .._store.queues import Queues
from .._store.readers import visit
from .service import Maintenance

#: With no bulletin, it stands in this many times in one retention.
_TIMES = 12

_standbys: dict[tuple[int, Settings], "Standby"] = {}


def stand_by(server: Queues, user: object) -> None:
    """Keep a standby running for at least as long as `user` lives."""
    key = (os.getpid(), server.client.settings)
    if not (standby := _standbys.get(key)):
        standby = _standbys.setdefault(key, new := Standby(server))
        if standby is new:
            standby.duty.start()
            atexit.register(standby.stop)
    standby.users.add(user)


class Standby:
    def __init__(self, server: Queues) -> None:
        self._server = server
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self._subscription: Subscription | None = None
        self._maintenance: Maintenance | None = None
        # A process that has just started may be the first for a long time, and may not last.
        self._due = time.monotonic() + min(self._interval(), timings.no_leader)
        self._pause = timings.pause
        self.duty = Duty("standby", self._step)

    def stop(self) -> None:
        self.duty.interrupt()
        if maintenance := self._maintenance:
            maintenance.interrupt()
        self.duty.stop()
        if self._subscription:
            self._subscription.close()

    def _interval(self) -> float:
        return self._server.settings.server_retention / _TIMES * random.uniform(0.5, 1)

    def _step(self, duty: Duty) -> None:
        duty.sleep(self._pause)  # A process that ends within this time pays nothing.
        if duty.stopping:
            return
        try:
            if not self._subscription or self._subscription.error:
                self._subscription = self._server.client.subscribe(BULLETIN, self._read)
                self._pause = timings.pause
        except KubeMQError as error:
            self._pause = min(self._pause * 2, timings.again)
            if isinstance(error, ConnectionFailed) and not self.users:
                del _standbys[os.getpid(), self._server.client.settings]
                atexit.unregister(self.stop)
                duty.interrupt()
            raise
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._interval()
            with visit(self._server) as visitor:
                self._maintenance = Maintenance(self._server, visitor.claims)
                try:
                    self._maintenance.run_once()
                finally:
                    self._maintenance.stop()

    def _read(self, bulletin: Message) -> None:
        with contextlib.suppress(AttributeError, RecursionError, ValueError):
            forwards = {key: str(value) for key, value in json.loads(bulletin.body).items()}
            self._server.registry.bulletin = forwards, time.monotonic() + 3 * timings.rounds
            self._due = time.monotonic() + 3 * timings.rounds + self._interval()
