"""``celery kubemq metrics``: a Prometheus collector that asks the server at each scrape."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector, CollectorRegistry

from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.census import take_census
from kubemq_celery_common.messages import Depth

from .._model import envelope as env
from .._model.channels import levels, queue_channel
from .._store.counts import count, heads, live_leases
from .._store.queues import Queues
from .connecting import connect, known_queues

logger = logging.getLogger(__name__)

_LONGEST_PEEK = 1024

_OF_EACH_QUEUE = {
    "tasks_waiting": "Tasks that a worker could take now, on all priority levels",
    "tasks_held": "Tasks that workers have taken and not yet settled",
    "tasks_scheduled": "Tasks that wait for their ETA",
    "tasks_dead": "Dead letters that came from the queue",
    "tasks_stranded": "Waiting tasks that the server does not deliver",
    "oldest_task_age_seconds": "How long the oldest waiting task has waited",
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
        self._letters: tuple[Depth | None, Counter[str | None]] = (None, Counter())

    def collect(self) -> list[GaugeMetricFamily]:
        try:
            gauges = list(self._measure(connect(self._app)))
        except KubeMQError as error:
            logger.warning("Could not ask KubeMQ for metrics: %s", error)
            gauges = []
        return [_gauge("up", "Whether the server answered", bool(gauges)), *gauges]

    def _measure(self, server: Queues) -> Iterator[GaugeMetricFamily]:
        client, queues = server.client, self._queues or known_queues(self._app, server)
        dead = self._count_letters(server)
        rows = count(server, queues, dead)
        found = heads(client, [name for queue in queues for name in levels(queue)])
        gauges = [_gauge(*each, labels=["queue"]) for each in _OF_EACH_QUEUE.items()]
        now = client.now()
        for queue, *counts in rows:
            own = [found[name] for name in levels(queue) if name in found]
            ages = [now - env.waiting_since(head.oldest) for head in own if head.oldest]
            # With no depths from the server, there is no telling.
            seen = (
                [sum(head.stranded for head in own), max([0, *ages])]
                if own or not counts[0]
                else []
            )
            # Text that Python can hold is not always UTF-8.
            label = queue.encode(errors="backslashreplace").decode()
            for gauge, value in zip(gauges, counts + seen, strict=False):
                if value is not None:
                    gauge.add_metric([label], value)
        yield from gauges
        if dead is not None:
            yield _gauge("dead_letters", "All that the dead-letter queue has", dead.total())
        yield _gauge("workers", "Workers that are connected", len(live_leases(server)))
        if (census := take_census(client) or client.list_channels()) is not None:
            yield _gauge("server_channels", "Queue channels of all namespaces", len(census))

    def _count_letters(self, server: Queues) -> Counter[str | None] | None:
        """Tell where the oldest came from. To read further would rewrite them at each scrape."""
        if not (name := server.settings.dead_letter_queue):
            return None
        channel = queue_channel(name)
        if (depth := server.client.depths([channel]).get(channel)) is None:
            return None
        if depth != self._letters[0]:
            most = min(depth.waiting, _LONGEST_PEEK)
            letters = server.client.peek(channel, most) if most else []
            origins = Counter(each.tags.get(env.DEAD_FROM) for each in letters)
            origins[None] += depth.waiting - len(letters)
            self._letters = depth, origins
        return self._letters[1]


def _gauge(name: str, text: str, value: float | None = None, **more: Any) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kubemq_celery_{name}", f"{text}.", value, **more)
