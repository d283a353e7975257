"""Registration with Celery. The worker's own modules load only when a worker starts."""

import sys
from typing import Any

from celery import signals
from celery.app.backends import BACKEND_ALIASES

from kubemq_celery_common.names import SCHEME_SPELLINGS

from . import patches


def register() -> None:
    BACKEND_ALIASES.update(
        dict.fromkeys(SCHEME_SPELLINGS, "kubemq_celery.backend:KubeMQResultBackend")
    )
    patches.keep_grpc_files_in_children()
    signals.worker_init.connect(_on_worker_init)
    signals.import_modules.connect(_on_import_modules)


def _on_import_modules(**_: Any) -> None:
    if "flower.app" in sys.modules:
        patches.show_queues_in_flower()


def _on_worker_init(sender: Any, **_: Any) -> None:
    if sender.app.connection_for_read().transport.driver_type == "kubemq":
        from . import worker

        worker.install(sender.app)
