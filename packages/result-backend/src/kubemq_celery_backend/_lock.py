"""Locks between processes, which lapse if their holder dies."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.threads import Background

from ._entries import LONGEST_LEASE, Entry, Kind
from ._value_channel import ValueChannel

logger = logging.getLogger(__package__)


class Lock:
    """One contender for a lock, which is a final entry at the head of a channel."""

    def __init__(self, client: Client, channel: str, lease: float) -> None:
        self._client, self.channel, self._lease = client, channel, lease
        self._token = secrets.token_hex(8).encode()

    def read(self) -> Entry:
        return self._handle().read()

    def is_held(self) -> bool:
        head = self.read()
        return head.kind is Kind.FINAL and not head.expired(self._client.now())

    def acquire(self) -> bool:
        """Take the lock or renew it, and tell whether that worked."""
        return self.write(Entry(Kind.FINAL, self._token, self._lease, renews=True))

    def release(self, note: bytes = b"") -> None:
        self.write(Entry(Kind.RESET, note))

    def write(self, entry: Entry) -> bool:
        return self._handle().write(entry)

    def _handle(self) -> ValueChannel:
        return ValueChannel(self._client, self.channel, parse=_parse)


def _parse(message: Message) -> Entry:
    """Nothing that a contender could not have written may hold the lock."""
    entry = Entry.on_shard(message)
    endless = entry.kind is Kind.FINAL and not 0 < entry.lifetime <= LONGEST_LEASE
    return replace(entry, kind=Kind.MARKER) if endless or entry.kind is Kind.NEWER else entry


@contextlib.contextmanager
def renewing(renew: Callable[[], object], lease: float) -> Iterator[None]:
    """Keep calling `renew`, on a thread that ends with the block."""

    def keep_up() -> None:
        thread.wait(lease / 3)
        while not thread.stopping:
            try:
                renew()
            except KubeMQError as error:
                logger.warning("Could not renew a lock, and will try again: %s", error)
            thread.wait(lease / 3)

    thread = Background("lock", keep_up, lambda error: logger.error("A lock lapses: %r", error))
    thread.start()
    try:
        yield
    finally:
        thread.stop()
