"""What a Celery worker needs on top of the Kombu transport."""

import threading
from typing import Any

from celery import bootsteps
from celery.worker.consumer import Connection, Gossip, Mingle


def install(app: Any) -> None:
    Mingle.compatible_transports.add("kubemq")
    Gossip.compatible_transports.add("kubemq")
    app.steps["consumer"].add(KubeMQStep)


class KubeMQStep(bootsteps.StartStopStep):  # type: ignore[misc]
    label = "KubeMQ"
    requires = (Connection,)

    def create(self, consumer: Any) -> None:
        _wake_on_call_soon(consumer)
        _ack_before_shutdown(consumer)
        _keep_started_jobs_at_shutdown(consumer)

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


def _wake_on_call_soon(consumer: Any) -> None:
    """Wake the consumer's loop when another thread or greenlet hands it work.

    Celery lets that wait for up to two seconds, and before 5.7 it includes acks.
    """
    call_soon = consumer.call_soon
    loop_thread = threading.get_ident()

    def call_soon_and_wake(*args: Any, **kwargs: Any) -> Any:
        pending = call_soon(*args, **kwargs)
        if threading.get_ident() != loop_thread and (connection := consumer.connection):
            connection.transport._interrupt()
        return pending

    consumer.call_soon = call_soon_and_wake


def _ack_before_shutdown(consumer: Any) -> None:
    """Celery 5.4 drops the acks that a green pool makes during a warm shutdown."""
    shutdown = consumer.shutdown

    def ack_and_shut_down() -> None:
        consumer.perform_pending_operations()
        shutdown()

    consumer.shutdown = ack_and_shut_down


def _keep_started_jobs_at_shutdown(consumer: Any) -> None:
    """Let a task that has just been written to a prefork child be acked in a warm shutdown.

    Recent Celery forgets such a job if the child has not yet reported taking it. The child runs
    it all the same, no ack follows, and the next worker runs it again.
    """
    on_close = consumer.blueprint.on_close

    def close_keeping_jobs() -> None:
        jobs = getattr(getattr(consumer.pool, "_pool", None), "_cache", {})
        written = {key: job for key, job in jobs.items() if getattr(job, "_write_to", None)}
        on_close()
        jobs.update(written)

    consumer.blueprint.on_close = close_keeping_jobs
