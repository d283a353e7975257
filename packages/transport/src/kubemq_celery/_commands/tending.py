"""``celery kubemq upkeep``: a worker's housekeeping, with no worker."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .._model.records import queue_record
from .._store.queues import Queues
from .._upkeep.losses import uncover
from .._upkeep.service import Upkeep
from .connecting import app_queues
from .watching import watch


def tend_once(app: Any, server: Queues) -> None:
    _prepare(app, server).run_once()


def tend(app: Any, warn: Callable[[str], None]) -> NoReturn:
    @contextlib.contextmanager
    def tending(server: Queues, fail: Callable[[Exception], None]) -> Iterator[None]:
        upkeep = _prepare(app, server)
        upkeep.start(fail)
        try:
            warn(f"Looking after {server.settings.masked_url()}.")
            yield
        finally:
            upkeep.stop()

    watch(app, tending, warn)


def _prepare(app: Any, server: Queues) -> Upkeep:
    queues = app_queues(app)
    for queue in queues:
        server.registry.put(queue_record(queue.name))
    uncover(server, queues)
    return Upkeep(server)
