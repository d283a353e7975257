"""``celery kubemq upkeep``: a worker's maintenance, with no worker."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._maintenance.service import Maintenance
from .._model.records import queue_record
from .._store.readers import Visitor
from .connecting import app_queues
from .output import warn


def tend_once(app: Any, visitor: Visitor) -> None:
    with _maintenance(app, visitor) as maintenance:
        maintenance.run_once()


@contextlib.contextmanager
def tending(app: Any, visitor: Visitor) -> Iterator[None]:
    with _maintenance(app, visitor) as maintenance:
        maintenance.stand_for_lead()
        maintenance.start()
        warn(f"Looking after {visitor.server.settings.masked_url()}.")
        yield


@contextlib.contextmanager
def _maintenance(app: Any, visitor: Visitor) -> Iterator[Maintenance]:
    visitor.server.registry.put(*(queue_record(each.name) for each in app_queues(app)))
    maintenance = Maintenance(visitor.server, visitor.claims)
    try:
        yield maintenance
    finally:
        maintenance.stop()
