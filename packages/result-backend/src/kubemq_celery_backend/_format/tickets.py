"""The queue for a lock, as its entries in the log tell it.

A claim that is new gets a *ticket*, which is the server's stamp on it. The lock belongs to the
lowest ticket that has neither lapsed nor been withdrawn. A renewal repeats its ticket, so the
entries of the last few seconds are all that a reader needs.
"""

from collections.abc import Iterable
from typing import NamedTuple

from .entries import Entry, Kind

#: No claim is believed for more than this many seconds, so older entries need not be read.
LONGEST_LEASE = 20.0


class Ticket(NamedTuple):
    #: In microseconds, by the server's clock.
    number: int
    #: When it lapses unless it is renewed, by the same clock.
    ends: float


def claim(key: str, claimant: str, lease: float, number: int = 0) -> Entry:
    return Entry(key, Kind.CLAIM, str(number).encode() if number else b"", lease, claimant)


def withdrawal(key: str, claimant: str) -> Entry:
    return Entry(key, Kind.ERASED, note=claimant)


def standing(entries: Iterable[Entry], now: float) -> dict[str, Ticket]:
    """Return the tickets that stand, by claimant. The entries must be in order."""
    tickets: dict[str, Ticket] = {}
    withdrawn = set()
    for entry in entries:
        if entry.kind is Kind.ERASED:
            withdrawn.add(entry.note)
        elif entry.kind is Kind.CLAIM:
            number = int(entry.body[:20]) if entry.body.isdigit() else int(entry.timestamp * 1e6)
            ends = entry.timestamp + min(entry.lifetime, LONGEST_LEASE)
            tickets[entry.note] = Ticket(number, ends)
    return {
        claimant: ticket
        for claimant, ticket in tickets.items()
        if ticket.ends > now and claimant not in withdrawn
    }
