"""A task's own channel, which holds a copy of its state for clients other than Celery.

The backend never reads a state from here. The server keeps three files open for each channel, so by
default only the first results of each day get one.
"""

import math

from kubemq_celery_common.client import Client
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import pad

from .._format.entries import Entry, Kind, new_id
from .._settings import BackendSettings

_COPY = Format("celery-result", 1)
#: The channels that all processes together make in one period of the server's retention.
BUDGET = 200
#: A writer removes at most this many older messages, so that it ends whatever others do.
_MOST_REMOVED = 1000


class Copies:
    """Any thread may use it."""

    def __init__(self, client: Client, settings: BackendSettings) -> None:
        self._client, self._settings = client, settings
        self._spent_period: int | None = None

    def within_budget(self) -> bool:
        """Draw the next number of this period, unless this process has drawn one too high."""
        period = int(self._client.now() // self._settings.server_retention)
        if period == self._spent_period:
            return False
        counter = self._settings.store_channel("budget", period)
        self._client.send_repeatable(pad(counter))
        drawn = self._client.take(counter)
        if drawn and drawn[0].sequence > BUDGET:
            self._spent_period = period
        return bool(drawn) and period != self._spent_period

    def write(self, entry: Entry) -> None:
        """Append a state, and then remove the older ones. A peek never finds the channel empty."""
        copy = Message(entry.key, entry.body, {"kind": entry.kind.value}, _COPY.label, entry.id)
        if 0 < entry.lifetime < self._settings.server_retention:
            seconds = math.ceil(entry.lifetime)
            copy.expiration = seconds if seconds <= self._client.limits().expiration else 0
        self._client.send_repeatable(copy)
        self._bring_to_front(copy, past_finals=False)

    def erase(self, key: str) -> None:
        end = pad(key, new_id())
        self._client.send(end)
        if self._bring_to_front(end, past_finals=True):
            self._client.take(key)

    def _bring_to_front(self, ours: Message, *, past_finals: bool) -> bool:
        for _ in range(_MOST_REMOVED):
            head = next(iter(self._client.peek(ours.channel)), None)
            if not head or head.id == ours.id:
                return bool(head)
            if head.tags.get("kind") == Kind.FINAL.value and not past_finals:
                break
            taken = self._client.take(ours.channel)
            if taken and taken[0].id != head.id:
                # Another writer has removed the head first, so this one was meant to stay.
                self._client.send(taken[0])
                break
        return False
