"""Events that tell waiters of a new state, or of several. No I/O."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kubemq_celery_common.messages import Message

from ._entries import PER_TASK_FORMAT, SHARED_FORMAT, Entry
from ._rows import join_rows, split_rows

#: Every waiting process gets every notice, so larger states are left for their waiters to read.
LARGEST_BODY = 16 * 2**10
_MOST_IN_EVENT = 32


class Notice(NamedTuple):
    key: str
    version: str
    #: Empty if the state has to be read.
    body: bytes
    #: Whether its writer saw it take effect. If not, an earlier success may stand.
    checked: bool


def version_of(entry: Entry) -> str:
    """Return what tells an entry from the others of its key, as its notice has it."""
    return entry.id if entry.key else str(entry.sequence)


def lone_event(subject: str, notice: Notice) -> Message:
    if notice.checked:  # Version 0.1 knows only this form.
        tags = {"format": str(PER_TASK_FORMAT), "sequence": notice.version}
    else:
        tags = {"format": str(SHARED_FORMAT), "id": notice.version}
    return Message(subject, notice.body, tags, notice.key)


def events_of(subject: str, unchecked: Sequence[Notice]) -> Iterator[Message]:
    for start in range(0, len(unchecked), _MOST_IN_EVENT):
        some = unchecked[start : start + _MOST_IN_EVENT]
        body = join_rows([([each.key, each.version], each.body) for each in some])
        yield Message(subject, body, {"format": str(SHARED_FORMAT)})


def notices_in(event: Message) -> list[Notice]:
    """Return none for an event that this version cannot read."""
    tags = event.tags
    if tags.get("format") == str(PER_TASK_FORMAT) and "sequence" in tags:
        return [Notice(event.metadata, tags["sequence"], event.body, checked=True)]
    if tags.get("format") != str(SHARED_FORMAT):
        return []
    if "id" in tags:
        return [Notice(event.metadata, tags["id"], event.body, checked=False)]
    try:
        rows = split_rows(event.body, (str, str))
    except ValueError:
        return []
    return [Notice(key, version, body, checked=False) for (key, version), body in rows]
