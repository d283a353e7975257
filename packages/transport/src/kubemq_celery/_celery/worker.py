"""What a Celery worker needs on top of the Kombu transport."""

import contextlib
import logging
from typing import Any

from celery import bootsteps
from celery.worker.consumer import Connection

from kubemq_celery_common import Refused
from kubemq_celery_common.settings import KEY_PREFIX_WARNING, key_prefix_in

from .._model.routing import QueueSpec
from .._upkeep.losses import uncover
from . import patches

logger = logging.getLogger(__name__)


def install(app: Any) -> None:
    patches.allow_mingle_and_gossip()
    app.steps["consumer"].add(KubeMQStep)


class KubeMQStep(bootsteps.StartStopStep):  # type: ignore[misc]
    label = "KubeMQ"
    requires = (Connection,)

    def create(self, consumer: Any) -> None:
        patches.wake_on_call_soon(consumer)
        patches.ack_before_shutdown(consumer)
        patches.keep_started_jobs_at_shutdown(consumer)
        patches.reject_what_cannot_be_handled(consumer)
        patches.back_off_when_refused(consumer)
        patches.ignore_malformed_gossip(consumer)

    def start(self, consumer: Any) -> None:
        connection = consumer.connection
        server = connection.transport._queues
        if (
            prefix := key_prefix_in(connection.transport_options)
        ) and not server.settings.namespace:
            logger.error(KEY_PREFIX_WARNING.format(prefix))
        queues = map(QueueSpec.of, consumer.app.amqp.queues.consume_from.values())
        with contextlib.suppress(Refused):  # The consumer is about to be refused too, and says so.
            uncover(server, [queue for queue in queues if not queue.temporary])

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
