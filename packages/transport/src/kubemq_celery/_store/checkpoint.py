"""A copy of the registry's table, so that a new process need not replay the whole log.

Any checkpoint is right, and a process that finds none is only slower to start.
"""

from typing import NamedTuple

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.channels import CHECKPOINT
from .._model.records import Table, entry

_FORMAT = "kombu-checkpoint/1"
#: A process that had to replay this many entries, which takes about 0.1 s, writes a new one.
_WORTHWHILE = 500
#: A peek at a channel that has a message returns well within this time.
_GLANCE = 0.1


class Checkpoint(NamedTuple):
    #: The number of the last entry of the log that it includes.
    covers: int = 0
    entries: bytes = b""

    @classmethod
    def read(cls, client: Client) -> "Checkpoint":
        head = client.glance(CHECKPOINT, 1, _GLANCE)
        return cls._of(head[0]) if head else cls()

    def replace(self, client: Client, table: Table, covers: int) -> None:
        """Store a table that includes entry `covers`, if that is far enough from this one."""
        if not self._is_far_from(covers):
            return
        entries = b"\n".join(entry(record, at) for record, at in table.all().items())
        client.send(Message(CHECKPOINT, entries, {"covers": str(covers)}, _FORMAT))
        # Drop those ahead of it that are much older, or are of a log that the server has lost.
        while head := client.glance(CHECKPOINT, 1, _GLANCE):
            if (ahead := self._of(head[0])).covers <= covers and not ahead._is_far_from(covers):
                return
            client.take(CHECKPOINT)

    @classmethod
    def _of(cls, message: Message) -> "Checkpoint":
        covers = int(env.number(message, "covers")) if message.metadata == _FORMAT else 0
        return cls(covers, message.body) if 0 < covers < 2**62 else cls()

    def _is_far_from(self, covers: int) -> bool:
        return not self.covers or covers - self.covers >= _WORTHWHILE
