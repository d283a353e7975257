"""The registry's records, their stored form, and the table that a log of them adds up to.

A subject can have several records of most kinds. Of a *numbered* kind it has one, whose first field
is a number: a higher number replaces it, and of equal numbers the first in the log stays. So when
two processes write the next number, all readers agree on the winner. That is our one lock.
"""

import json
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from kubemq_celery_common.formats import Format

from .routing import Binding, QueueSpec

#: An event has one entry on each line. In version 1 it had one entry, and no label.
ENTRIES = Format("kombu-records", 2)
#: A record that is not lasting lapses after the retention, but no sooner than this.
SHORTEST_LAPSE = 86400.0

#: The types of each kind's fields. Entries of other kinds are left out.
_FIELDS: dict[str, tuple[type, ...]] = {
    "binding": (str, str, str),  # of an exchange: its type, the pattern and the queue
    "queue": (),  # it has been declared, or sent a task
    "priority": (int,),  # of a queue: its maximum
    "uses": (str,),  # of a queue: a channel that it needs only now and then
    "serves": (str,),  # of a seat: a queue whose messages its journal may have
    "loss": (int, bool),  # of a channel: how many the server deleted, and whether that is a bound
    # Only earlier releases wrote these.
    "delays": (),  # of a queue: it may use any of its rungs
    "lease": (str, str, int),  # of a consumer: a queue for which it had a journal
}
_NUMBERED: dict[str, tuple[type, ...]] = {
    "claim": (int, str),  # of a seat, a channel or a job: its holder's address, or "" if free
    "position": (int, int, int),  # of a channel: its last removed sequence or -1, and its pads
    "forward": (int, str),  # of a channel: the one that stands in for it
    "retired": (int, str, str, str),  # of a channel: its queue, its own name, the salvage so far
    "renewal": (int, float, float),  # of a queue: its oldest stamp, and when an open round began
    "reply": (int, str),  # of a reply queue: its owner's address
}

Kind = Literal[
    "binding",
    "queue",
    "priority",
    "uses",
    "serves",
    "loss",
    "delays",
    "lease",
    "claim",
    "position",
    "forward",
    "retired",
    "renewal",
    "reply",
]


class Record(NamedTuple):
    kind: Kind
    #: What it is looked up by.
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


def entries(records: Iterable[tuple[Record, float]], removed: bool = False) -> bytes:
    """Return the stored form of records, each with the time at which it was written."""
    lines = (json.dumps({**each._asdict(), "at": at, "removed": removed}) for each, at in records)
    return "\n".join(lines).encode()


class Table:
    """When each record was last written.

    A subject's records are replaced as a whole, so any thread may read while one writes.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, dict[Record, float]]] = {
            kind: {} for kind in _FIELDS | _NUMBERED
        }

    def find(self, kind: Kind, subject: str) -> dict[Record, float]:
        return self._kinds[kind].get(subject, {})

    def all(self, kind: Kind | None = None) -> dict[Record, float]:
        kinds = [self._kinds[kind]] if kind else self._kinds.values()
        groups = [group for subjects in kinds for group in subjects.copy().values()]
        return {record: at for group in groups for record, at in group.items()}

    def add(self, record: Record, at: float) -> None:
        group = self.find(record.kind, record.subject)
        if record.kind in _NUMBERED and record not in group:
            for current, written in group.items():
                # Its writer may have forgotten a lapsed one, and begun again from 1.
                lapsed = not current.lasting and at - written > SHORTEST_LAPSE
                if record.fields[0] <= current.fields[0] and not lapsed:
                    return
            group = {}
        self._kinds[record.kind][record.subject] = {**group, record: at}

    def remove(self, record: Record) -> None:
        group = self.find(record.kind, record.subject)
        if rest := {each: at for each, at in group.items() if each != record}:
            self._kinds[record.kind][record.subject] = rest
        else:
            self._kinds[record.kind].pop(record.subject, None)

    def apply(self, line: bytes) -> bool:
        """Take in an entry of the log. Return False if it is not one."""
        try:
            read = json.loads(line)
            record = Record(read["kind"], read["subject"], tuple(read["fields"]), read["lasting"])
            types = _FIELDS.get(record.kind, _NUMBERED.get(record.kind))
            if types is None or (record.kind == "renewal" and len(record.fields) == 1):
                return True  # An earlier release wrote it, and it means nothing now.
            if not (_is_sound(record, types) and math.isfinite(at := float(read["at"]))):
                return False
            self.remove(record) if read["removed"] else self.add(record, at)
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
            return False
        return True


def _is_sound(record: Record, types: tuple[type, ...]) -> bool:
    return (
        tuple(map(type, record.fields)) == types
        and all(math.isfinite(each) for each in record.fields if isinstance(each, float))
        and isinstance(record.subject, str)
        and isinstance(record.lasting, bool)
        and bool(record.subject)
        # These name a queue or a channel.
        and (record.kind not in ("uses", "serves", "lease") or bool(record.fields[0]))
    )
