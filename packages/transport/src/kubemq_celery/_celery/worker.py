"""What a Celery worker needs on top of the Kombu transport."""

import re
from typing import Any

from celery import bootsteps
from celery.worker.consumer import Connection

from kubemq_celery_common import Refused
from kubemq_celery_common.errors import as_connection_error

from .._consume.node import Node, acquire
from . import patches


def install(app: Any) -> None:
    patches.allow_mingle_and_gossip()
    app.steps["consumer"].add(KubeMQStep)


class KubeMQStep(bootsteps.StartStopStep):  # type: ignore[misc]
    label = "KubeMQ"
    requires = (Connection,)
    _node: Node | None = None

    def create(self, consumer: Any) -> None:
        patches.wake_on_call_soon(consumer)
        patches.ack_before_shutdown(consumer)
        patches.keep_started_jobs_at_shutdown(consumer)
        patches.reject_what_cannot_be_handled(consumer)
        patches.back_off_when_refused(consumer)
        patches.ignore_malformed_gossip(consumer)

    def start(self, consumer: Any) -> None:
        connection = consumer.connection
        transport, server = connection.transport, connection.transport._queues
        transport._is_worker = True
        transport._may_run_ahead = consumer.prefetch_multiplier > 1
        if server.settings.dead_letter_failures:
            patches.keep_failed_tasks()
        try:
            self._node = acquire(server)
        except Refused as error:
            raise as_connection_error(error) from error  # A worker outlives that, and tries again.
        self._node.maintenance.stand_for_lead()

    def stop(self, consumer: Any) -> None:
        node, self._node = self._node, None
        if node:
            node.release()

    shutdown = stop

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
                key: "********" if re.search("token|proxy", key, re.IGNORECASE) else value
                for key, value in connection.transport_options.items()
            },
        )
        return {"broker": info}
