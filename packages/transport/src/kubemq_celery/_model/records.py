"""The registry's records, their stored form, and the table that a log of them adds up to."""

import json
import math
import re
from typing import Any, Literal, NamedTuple

from kubemq_celery_common.errors import warn_once

from .routing import Binding, QueueSpec

VERSION = 1

#: The types of each kind's fields. Other kinds are kept, for the release that wrote them.
_FIELDS: dict[str, tuple[type, ...]] = {
    "binding": (str, str, str),  # of an exchange: its type, the pattern and the queue
    "queue": (),  # it has been declared, or sent a task
    "priority": (int,),  # of a queue: its maximum
    "delays": (),  # of a queue: it has scheduled messages
    "lease": (str, str, int),  # of a lease: a queue, and the server's host and start
    # Of a lease: a client ID that is connected for as long as its owner is, and its retention.
    "presence": (str, float),
    "renewal": (float,),  # of a channel: when a round began
    "loss": (int, bool),  # of a channel: how many messages the server deleted, and whether all
    "canary": (float, int),  # of a channel: when it was written to, and the server's start
}

Kind = Literal[
    "binding", "queue", "priority", "delays", "lease", "presence", "renewal", "loss", "canary"
]


class Record(NamedTuple):
    kind: Kind
    #: What it is looked up by: an exchange, a queue, a lease or a channel.
    subject: str
    fields: tuple[Any, ...] = ()
    #: Whether it stays until removed, rather than lapsing when nobody keeps it.
    lasting: bool = False


def binding_record(binding: Binding, lasting: bool = False) -> Record:
    return Record("binding", binding.exchange, binding[1:], lasting)


def queue_record(queue: str) -> Record:
    return Record("queue", queue, lasting=True)


def priority_record(queue: QueueSpec) -> Record:
    return Record("priority", queue.name, (queue.max_priority,), lasting=not queue.temporary)


def entry(record: Record, at: float, removed: bool = False) -> bytes:
    return json.dumps({"v": VERSION, **record._asdict(), "at": at, "removed": removed}).encode()


def _is_sound(record: Record) -> bool:
    types = tuple(map(type, record.fields))
    if types != _FIELDS.get(record.kind, types) or not isinstance(record.subject, str):
        return False
    if not all(math.isfinite(each) for each in record.fields if isinstance(each, float)):
        return False
    if record.kind in ("lease", "presence"):
        return bool(re.fullmatch("[0-9a-f]{16}", record.subject) and record.fields[0])
    return bool(record.subject)


class Table:
    """When each record was last written.

    A subject's records are replaced as a whole, so any thread may read while one writes.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], dict[Record, float]] = {}

    def find(self, kind: Kind, subject: str) -> dict[Record, float]:
        return self._groups.get((kind, subject), {})

    def all(self, kind: Kind | None = None) -> dict[Record, float]:
        groups = [group for key, group in self._groups.copy().items() if kind in (None, key[0])]
        return {record: at for group in groups for record, at in group.items()}

    def set(self, record: Record, written: float | None) -> None:
        """Add a record, or with None remove it."""
        group = {**self._groups.get(record[:2], {}), record: written or 0.0}
        if written is None:
            del group[record]
        if group:
            self._groups[record[:2]] = group
        else:
            self._groups.pop(record[:2], None)

    def apply(self, stored: bytes) -> bool:
        """Take in an entry of the log. Return False if it is not one."""
        try:
            read = json.loads(stored)
            if read["v"] > VERSION:
                warn_once("KubeMQ has registry records of a newer version; upgrade this process.")
                return True
            record = Record(read["kind"], read["subject"], tuple(read["fields"]), read["lasting"])
            if not _is_sound(record):
                return False
            self.set(record, None if read["removed"] else float(read["at"]))
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
            return False
        return True
