"""Registration with Celery. The worker's own modules load only when a worker starts."""

from typing import Any

from celery import signals
from celery.app.backends import BACKEND_ALIASES

from kubemq_celery_common.names import SCHEME_SPELLINGS


def register() -> None:
    BACKEND_ALIASES.update(
        dict.fromkeys(SCHEME_SPELLINGS, "kubemq_celery.backend:KubeMQResultBackend")
    )
    signals.worker_init.connect(_on_worker_init)


def _on_worker_init(sender: Any, **_: Any) -> None:
    if sender.app.connection_for_read().transport.driver_type == "kubemq":
        from . import worker

        worker.install(sender.app)
