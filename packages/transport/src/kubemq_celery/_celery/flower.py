"""What Flower's Broker tab asks of a broker."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from .._model.settings import TransportSettings
from .._store import counts
from .._store.queues import Queues
from .._store.readers import visit


class FlowerBroker:
    def __init__(self, url: str, options: Mapping[str, Any] | None, use_ssl: object) -> None:
        self._settings = TransportSettings.read(url, options or {}, use_ssl)

    async def queues(self, names: Sequence[str]) -> list[dict[str, Any]]:
        rows = await asyncio.to_thread(self._count, names)
        return [
            {
                "name": row.queue,
                "messages": (row.waiting or 0) + row.held,
                "consumers": row.consumers,
                "messages_ready": row.waiting,
                "messages_unacknowledged": row.held,
            }
            for row in rows
        ]

    def _count(self, names: Sequence[str]) -> list[counts.Row]:
        """Flower asks only for the queues that have workers."""
        with visit(server := Queues(self._settings)) as visitor:
            fleet = counts.reports(visitor.claims.member)
            return counts.count(visitor, sorted({*names, *server.known()}), fleet)
