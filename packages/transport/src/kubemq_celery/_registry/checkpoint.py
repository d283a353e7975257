"""A copy of the registry's table, so that a new process need not replay the whole log.

Any checkpoint is right, and a process that finds none is only slower to start.
"""

import zlib
from typing import NamedTuple

from kubemq_celery_common.client import Client
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import Peeker

from .._model import envelope as env
from .._model.channels import CHECKPOINT
from .._model.records import Table, entries

_FORMAT = Format("kombu-checkpoint", 2)


class Checkpoint(NamedTuple):
    #: The number of the last entry of the log that it includes.
    covers: int = 0
    entries: bytes = b""

    @classmethod
    def read(cls, client: Client) -> "Checkpoint":
        head = _head(client)
        return cls._of(head) if head else cls()

    @classmethod
    def write(cls, client: Client, covers: int, table: Table, *, log_is_new: bool) -> None:
        """Store a table that includes entry `covers`, and drop the checkpoints ahead of it."""
        body = zlib.compress(entries(table.all().items()))

        def is_outdated(message: Message) -> bool:
            theirs = cls._of(message).covers
            return theirs != covers if log_is_new else theirs < covers

        client.send(Message(CHECKPOINT, body, {"covers": str(covers)}, _FORMAT.label))
        while (head := _head(client)) and is_outdated(head):
            for taken in client.take(CHECKPOINT):
                if not is_outdated(taken):  # Another process was dropping the same one.
                    client.send(env.copy(taken))
                    return

    @classmethod
    def _of(cls, message: Message) -> "Checkpoint":
        covers = int(env.number(message, "covers")) if _FORMAT.version_of(message) else 0
        try:
            return cls(covers, zlib.decompress(message.body)) if 0 < covers < 2**62 else cls()
        except zlib.error:
            return cls()


def _head(client: Client) -> Message | None:
    """If there is no checkpoint, this is a pad, which expires by itself."""
    return next(iter(Peeker(client, CHECKPOINT, expiration=1).peek(1)), None)
