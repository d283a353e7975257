"""What a Celery worker needs on top of the Kombu transport."""

import logging
import time
from typing import Any

from celery import bootsteps
from celery.worker import state
from celery.worker.consumer import Connection

from . import patches

logger = logging.getLogger(__name__)

#: A connection that lasts less than this has failed at once.
_BRIEF = 5.0
#: Celery's own steps for a broker that cannot be reached.
_PAUSE_STEP, _LONGEST_PAUSE = 2, 32


def install(app: Any) -> None:
    patches.allow_mingle_and_gossip()
    app.steps["consumer"].add(KubeMQStep)


class KubeMQStep(bootsteps.StartStopStep):  # type: ignore[misc]
    label = "KubeMQ"
    requires = (Connection,)

    def create(self, consumer: Any) -> None:
        self._started_at, self._brief_starts = time.monotonic() - _BRIEF, 0
        patches.wake_on_call_soon(consumer)
        patches.ack_before_shutdown(consumer)
        patches.keep_started_jobs_at_shutdown(consumer)
        patches.reject_what_cannot_be_handled(consumer)
        patches.ignore_malformed_gossip(consumer)

    def start(self, consumer: Any) -> None:
        """Back off from a server that accepts connections and then refuses the consumer.

        Celery pauses only when it cannot connect.
        """
        brief = time.monotonic() - self._started_at < _BRIEF
        self._brief_starts = self._brief_starts + 1 if brief else 0
        if self._brief_starts == 2:
            logger.error("The connection keeps failing at once, so tries are spaced out from now.")
        until = time.monotonic() + min((self._brief_starts - 1) * _PAUSE_STEP, _LONGEST_PAUSE)
        while time.monotonic() < until:
            state.maybe_shutdown()
            time.sleep(0.1)
        self._started_at = time.monotonic()

    def info(self, consumer: Any) -> dict[str, Any]:
        """Replace the broker section of ``inspect stats``, where Celery's shows the token."""
        if not (connection := consumer.connection):
            return {}
        settings = connection.transport._settings
        info = connection.info()
        del info["password"]
        info.update(
            hostname=settings.host,
            port=settings.port,
            alternates=[url.rpartition("@")[2] for url in connection.alt],
            transport_options={
                key: "********" if "token" in key.lower() else value
                for key, value in connection.transport_options.items()
            },
        )
        return {"broker": info}
