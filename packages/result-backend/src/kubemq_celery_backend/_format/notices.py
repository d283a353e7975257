"""The events that tell waiters of new states."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kubemq_celery_common import Refused
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message

from .rows import join_rows, split_rows

_NOTICES = Format("celery-notices", 1)
#: Every waiting process gets every notice, so larger states are left for their waiters to read.
LARGEST_BODY = 16 * 2**10
_MOST_IN_EVENT = 32


class Notice(NamedTuple):
    key: str
    #: The ID of the entry that it tells of.
    version: str
    final: bool
    #: Empty if the state has to be read.
    body: bytes


def events_of(channel: str, notices: Sequence[Notice]) -> Iterator[Message]:
    for start in range(0, len(notices), _MOST_IN_EVENT):
        rows = ((each[:3], each.body) for each in notices[start : start + _MOST_IN_EVENT])
        yield Message(channel, join_rows(rows), metadata=_NOTICES.label)


def notices_in(event: Message) -> list[Notice]:
    """Return none for an event that this release cannot read. Waiters then read the store."""
    try:
        rows = split_rows(event.body, (str, str, bool)) if _NOTICES.version_of(event) else []
    except (Refused, ValueError):
        return []
    return [Notice(key, version, final, body) for (key, version, final), body in rows]
