"""Asking the server what all of its queue channels hold, which creates none."""

from collections.abc import Iterable
from typing import Any, NamedTuple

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
    def __init__(self, queues: Iterable[Any], settings: Settings) -> None:
        self._settings = settings
        #: The server's entries, which are read only on demand: most callers want one or two.
        self._by_name: dict[str, list[Any]] = {}
        for queue in queues:
            self._by_name.setdefault(queue.name, []).append(queue)

    def __len__(self) -> int:
        """Count the channels of all namespaces, as they share the server's files."""
        return len(self._by_name)

    def __contains__(self, channel: str) -> bool:
        """The server leaves out a channel whose messages have all aged out."""
        return bool(self._entries(channel))

    def __getitem__(self, channel: str) -> Holding:
        """Of channels whose names differ only in trimmed characters, this is the fullest."""
        return max(map(_holding, self._entries(channel)), default=Holding())

    def _entries(self, channel: str) -> list[Any]:
        name = self._settings.on_server(channel)
        return self._by_name.get(name) or self._by_name.get(name.strip(_wire.TRIMMED), [])


def _holding(queue: Any) -> Holding:
    dropped = queue.waiting - queue.messages if queue.readers else queue.first - 1
    return Holding(_wire.waiting_on(queue), queue.size, queue.first, queue.last, max(dropped, 0))


@redialling
def take_census(client: Client) -> Census | None:
    """Return None if the server does not have the call. Its cost grows with the channels."""
    queues = link_to(client.settings).list_queues()
    return None if queues is None else Census(queues, client.settings)
