"""Binders are the channels that hold packs and large bodies. Nothing is ever removed from one.

A reader downloads a binder from its start up to the body that it wants, and the server keeps three
files open for each binder. So a shard's first binders are small, and later ones grow.
"""

import logging
import math
import random
import time
from collections.abc import Sequence

from kubemq_celery_common import Refused
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import TooLarge
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message

from .._format.entries import Slot, new_id
from .._format.packs import Listing
from .._settings import BackendSettings
from .cache import Cache

logger = logging.getLogger(__package__)

_BODY = Format("celery-body", 1)
#: The size of a shard's first binders. It doubles after each `_BINDERS_OF_A_SIZE`, up to the
#: largest. Each size is a little under a power of two, which is what a server's limit tends to be.
_SMALLEST_BINDER, _LARGEST_BINDER, _BINDERS_OF_A_SIZE = 15 * 2**15, 15 * 2**20, 6
#: A binder has at most this many bodies, which leaves room in a peek of 100.
_MOST_BODIES = 80
#: We ask no server whether it allows messages of this size.
_SURELY_ALLOWED = 2**20 - 2**16
#: What the server adds to a body in a reply, generously.
_ENVELOPE = 1024
#: A body is taken to be gone once its binder has shown nothing new for this many seconds.
PATIENCE = 15.0
#: Seconds for a peek that must catch an offer of a dead reader's, which makes one every two.
SEARCH_WAIT = 3
_CACHED_BYTES = 32 * 2**20


class Binders:
    """Any thread may use it."""

    def __init__(self, client: Client, settings: BackendSettings) -> None:
        self._client, self._settings = client, settings
        self._bodies: Cache[Message] = Cache(_CACHED_BYTES)
        self._allowed, self._refused = _SURELY_ALLOWED, math.inf

    def check_size(self, size: int) -> None:
        """Raise `TooLarge` unless a body of this size can be both sent and read back.

        No call tells the server's limit, so we send that much to a name that it must refuse.
        """
        size += _ENVELOPE
        if size > self._settings.max_receive_size:
            limit = self._settings.max_receive_size
            raise TooLarge(f"A body of {size} bytes is larger than max_receive_size ({limit})")
        if size > self._allowed:
            try:
                self._client.send(Message("not a name", bytes(size)))
            except TooLarge:
                self._refused = min(self._refused, size)
                raise
            except Refused:
                self._allowed = max(self._allowed, size)

    def next_listing(self, listings: Sequence[Listing], size: int) -> Listing:
        """Return a listing with room for a body, after all of a shard's others."""
        now, stored = self._client.now(), [each for each in listings if each.slot.binder]
        if not size:
            return Listing(0, 0, now, Slot("", 0, new_id()), 0, now, b"")
        size += _ENVELOPE
        if stored and self._has_room(stored, size, now):
            binder, position, _ = stored[-1].slot
            slot, binder_bytes = (
                Slot(binder, position + 1, new_id()),
                stored[-1].binder_bytes + size,
            )
            return Listing(0, 0, now, slot, binder_bytes, stored[-1].binder_time, b"")
        return Listing(0, 0, now, Slot(new_id(), 1, new_id()), size, now, b"")

    def put(self, slot: Slot, body: bytes) -> None:
        self._client.send(Message(self.channel_of(slot), body, {}, _BODY.label, slot.id))

    def get(self, slot: Slot, *, expected: bool = True) -> bytes:
        """Return a body, or an empty one if the server does not have it."""
        if not (message := self._bodies.get(slot.id) or self._find(slot, slot.position, 1, set())):
            if not expected:
                return b""
            message = self._search(slot)
        return message.body if _BODY.version_of(message) else b""

    def channel_of(self, slot: Slot) -> str:
        return self._settings.store_channel("binder", slot.binder)

    def _find(self, slot: Slot, count: int, wait: int, shown: set[str]) -> Message | None:
        """Peek at a binder, and add the IDs of the bodies that it has to `shown`."""
        messages = self._client.peek(self.channel_of(slot), min(max(count, 1), 100), wait)
        for each in messages:
            self._bodies.put(each.id, each, len(each.body) + _ENVELOPE)
            shown.add(each.id)
        return next((each for each in messages if each.id == slot.id), None)

    def _search(self, slot: Slot) -> Message:
        """Look for a body that was not in its place, for as long as others keep turning up.

        Writers with neighbouring slots may have filled them in another order. Or a crash has left
        a dead reader, which offers only some of what it holds at a time.
        """
        shown: set[str] = set()
        count, last_news = slot.position + 1, time.monotonic()
        while time.monotonic() < last_news + PATIENCE:
            before = len(shown)
            # By then, a dead reader has stopped offering what the last peek has shown.
            time.sleep(random.uniform(0.15, 0.5))
            if message := self._find(slot, count, SEARCH_WAIT, shown):
                return message
            count = max(count, len(shown) + 2)
            last_news = time.monotonic() if len(shown) > before else last_news
        report_dropped(self.channel_of(slot))
        return self._bodies.put(slot.id, Message("", b""), _ENVELOPE)

    def _has_room(self, stored: Sequence[Listing], size: int, now: float) -> bool:
        last, binders = stored[-1], len({each.slot.binder for each in stored})
        limit = min(_SMALLEST_BINDER << (binders // _BINDERS_OF_A_SIZE), _LARGEST_BINDER)
        while last.binder_bytes + size > _SURELY_ALLOWED < limit and not self._allows(limit):
            limit //= 2
        return (
            last.binder_bytes + size <= limit
            and last.slot.position < min(_MOST_BODIES, self._client.most_in_a_read())
            # Once the server has dropped a binder's first bodies, a peek at its last is short.
            and now < last.binder_time + self._settings.server_retention / 4
        )

    def _allows(self, size: int) -> bool:
        try:
            if size < self._refused:
                self.check_size(size - _ENVELOPE)
        except TooLarge:
            return False
        return size < self._refused


def report_dropped(channel: str) -> None:
    logger.error(
        "KubeMQ has dropped results from %r. Check its STORE_MAX_ limits, and that the option "
        "server_retention is right.",
        channel,
    )
