"""``celery kubemq metrics``: a Prometheus collector that asks the server at each scrape."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector, CollectorRegistry

from kubemq_celery_common import ConnectionFailed, KubeMQError

from .._model.channels import queue_channel
from .._store import counts
from .._store.readers import Visitor, current_channel, visit
from .connecting import connect, known_queues

logger = logging.getLogger(__name__)

_OF_EACH_QUEUE = {
    "tasks_waiting": "Tasks that a worker could take now, on all priority levels",
    "tasks_held": "Tasks that workers have taken and not yet settled",
    "tasks_scheduled": "Tasks that wait for their ETA",
    "tasks_dead": "Dead letters that came from the queue",
    "consumers": "Processes that consume the queue",
    "oldest_task_age_seconds": "How long the oldest waiting task has waited",
    "tasks_stranded": "Waiting tasks that the server does not deliver",
}


def registry_for(app: Any, queues: list[str]) -> CollectorRegistry:
    with contextlib.suppress(ConnectionFailed):  # The server may come later, but a typo will stay.
        connect(app)
    registry = CollectorRegistry()
    registry.register(_Metrics(app, queues))
    return registry


class _Metrics(Collector):
    """Any thread may collect."""

    def __init__(self, app: Any, queues: list[str]) -> None:
        self._app, self._queues = app, queues
        self._letters: tuple[object, Counter[str | None]] = (None, Counter())

    def collect(self) -> list[GaugeMetricFamily]:
        try:
            with visit(connect(self._app)) as visitor:
                gauges = list(self._measure(visitor))
        except KubeMQError as error:
            logger.warning("Could not ask KubeMQ for metrics: %s", error)
            gauges = []
        return [_gauge("up", "Whether the server answered", bool(gauges)), *gauges]

    def _measure(self, visitor: Visitor) -> Iterator[GaugeMetricFamily]:
        server, fleet = visitor.server, counts.reports(visitor.claims.member)
        queues, dead = self._queues or known_queues(self._app, server), self._count_letters(visitor)
        stranded = counts.stranded(server, queues)
        gauges = [_gauge(*each, labels=["queue"]) for each in _OF_EACH_QUEUE.items()]
        for row in counts.count(visitor, queues, fleet, dead):
            age = 0 if row.waiting == 0 else row.oldest_seconds
            # Text that Python can hold is not always UTF-8.
            label = row.queue.encode(errors="backslashreplace").decode()
            for gauge, value in zip(gauges, [*row[1:-1], age, stranded[row.queue]], strict=True):
                if value is not None:
                    gauge.add_metric([label], value)
        yield from gauges
        yield _gauge("dead_letters", "All that the dead-letter queue has", dead.total())
        yield _gauge("workers", "Workers that answer", sum(each.acks for each in fleet))
        if (channels := server.client.list_channels()) is not None:
            yield _gauge("server_channels", "Queue channels of all namespaces", len(channels))

    def _count_letters(self, visitor: Visitor) -> Counter[str | None]:
        """Look at them only when the server's count has changed."""
        server = visitor.server
        channel = current_channel(server.registry, queue_channel(server.settings.dead_letters))
        if (depth := server.client.depths([channel])) != self._letters[0] or not depth:
            self._letters = depth, counts.origins(visitor)
        return self._letters[1]


def _gauge(name: str, text: str, value: float | None = None, **more: Any) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kubemq_celery_{name}", f"{text}.", value, **more)
