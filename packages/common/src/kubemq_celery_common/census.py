"""Asking the server what all of its queue channels hold, which creates none."""

from collections.abc import Mapping
from typing import NamedTuple

from . import _wire
from ._link import link_to, redialling
from .client import Client
from .settings import Settings

__all__ = ["Census", "Holding", "take_census"]


class Holding(NamedTuple):
    """What a channel holds. Removed messages count in all but `waiting` until retention ends."""

    waiting: int = 0
    size: int = 0
    first_sequence: int = 0
    last_sequence: int = 0
    #: How many the store has deleted unread. The next read of the channel resets it.
    dropped: int = 0


class Census:
    def __init__(self, holdings: Mapping[str, Holding], settings: Settings) -> None:
        self._holdings, self._settings = holdings, settings

    def __len__(self) -> int:
        """Count the channels of all namespaces, as they share the server's files."""
        return len(self._holdings)

    def __contains__(self, channel: str) -> bool:
        """The server leaves out a channel whose messages have all aged out."""
        name = self._settings.on_server(channel)
        return name in self._holdings or name.strip(_wire.TRIMMED) in self._holdings

    def __getitem__(self, channel: str) -> Holding:
        """Of channels whose names differ only in trimmed characters, this is the fullest."""
        name = self._settings.on_server(channel)
        found = self._holdings.get(name) or self._holdings.get(name.strip(_wire.TRIMMED))
        return found or Holding()


@redialling
def take_census(client: Client) -> Census | None:
    """Return None if the server does not have the call. Its cost grows with the channels."""
    if (queues := link_to(client.settings).list_queues()) is None:
        return None
    holdings: dict[str, Holding] = {}
    for queue in queues:
        dropped = queue.waiting - queue.messages if queue.readers else queue.first - 1
        waiting = _wire.waiting_on(queue)
        holding = Holding(waiting, queue.size, queue.first, queue.last, max(dropped, 0))
        holdings[queue.name] = max(holding, holdings.get(queue.name, holding))
    return Census(holdings, client.settings)
