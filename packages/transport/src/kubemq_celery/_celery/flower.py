"""What Flower's Broker tab asks of a broker."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from .._model.settings import TransportSettings
from .._store.counts import count
from .._store.queues import Queues


class FlowerBroker:
    def __init__(self, url: str, options: Mapping[str, Any] | None, use_ssl: object) -> None:
        self._settings = TransportSettings.read(url, options or {}, use_ssl)

    async def queues(self, names: Sequence[str]) -> list[dict[str, Any]]:
        rows = await asyncio.to_thread(count, Queues(self._settings), list(names))
        return [
            {
                "name": row.queue,
                "messages": row.waiting + (row.held or 0),
                "messages_ready": row.waiting,
                "messages_unacknowledged": row.held,
            }
            for row in rows
        ]
