"""Which task has a unique key, as the key's entries in the log tell it.

Each message that is sent for the key is a *sending*, with a token of its own. The entries of one
token may come in any order, since a task can end before its producer has recorded it.
"""

import math
from collections.abc import Iterable

from .entries import Entry, Kind

#: The first byte of a record's body. A sending is alone if no other stood when it was made.
_ALONE, _BESIDE = b"1", b"0"


def record(key: str, token: str, task_id: str, lifetime: float, *, alone: bool) -> Entry:
    return Entry(
        key, Kind.FINAL, (_ALONE if alone else _BESIDE) + task_id.encode(), lifetime, token
    )


def sign_of_life(key: str, token: str, lifetime: float) -> Entry:
    """After the first of these, a sending stands only for as long as they keep coming."""
    return Entry(key, Kind.LINE, lifetime=lifetime, note=token)


def end(key: str, token: str) -> Entry:
    return Entry(key, Kind.ERASED, note=token)


def ended(entries: Iterable[Entry]) -> set[str]:
    return {each.note for each in entries if each.kind is Kind.ERASED}


def unexpired(entries: list[Entry], now: float) -> dict[str, str]:
    """Return the task's ID by token, oldest first, whether or not the sending has `ended`."""
    latest = {each.note: each for each in entries if each.kind is Kind.LINE}
    return {
        each.note: each.body[1:].decode(errors="replace")
        for each in entries
        if each.kind is Kind.FINAL
        and not (each.expired(now) or latest.get(each.note, each).expired(now))
    }


def last_alone(entries: Iterable[Entry]) -> float:
    """Return a stamp before which no sending stands."""
    stamps = (e.timestamp for e in entries if e.kind is Kind.FINAL and e.body.startswith(_ALONE))
    return max(stamps, default=-math.inf)
