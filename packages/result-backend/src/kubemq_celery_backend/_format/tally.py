"""The lines that are recorded about a chord, and what follows from them."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any

from .entries import Entry, Kind

#: The fields that each kind of line must have.
_FIELDS: dict[str, dict[str, type | UnionType]] = {
    # The chord was applied, and has at least this many members.
    "opened": {"size": int},
    "size": {"size": int},
    # Its body is the structure of a header that has groups inside.
    "structure": {},
    "added": {},
    # Its body is a member's state and result.
    "part": {"task": str, "position": int | None},
    # The run that ended with the entry of this ID has sent its body, or has failed.
    "fired": {"upto": str},
}


def line(key: str, what: str, body: bytes = b"", **fields: object) -> Entry:
    return Entry(key, Kind.LINE, body, note=json.dumps({"line": what, **fields}))


def fields_of(entry: Entry) -> dict[str, Any]:
    """Return no fields for an entry that is not a line that this release would write."""
    try:
        fields = dict(json.loads(entry.note)) if entry.kind is Kind.LINE else {}
        kinds = _FIELDS[fields["line"]].items()
        return fields if all(isinstance(fields[name], kind) for name, kind in kinds) else {}
    except (KeyError, RecursionError, TypeError, ValueError):
        return {}


@dataclass
class Tally:
    """The latest run of a chord. A frozen chord may be applied more than once."""

    #: The IDs of the entry that the run before ended with, and of the last one that was read.
    after: str = ""
    upto: str = ""
    #: Whether the chord's first line is there. The server drops the oldest lines first.
    opened: bool = False
    #: The longest time between two lines of this run, in seconds.
    longest_silence: float = 0.0
    structure: Entry | None = None
    #: The claims that were made since the chord last fired.
    claims: list[Entry] = field(default_factory=list)
    _size: int | None = None
    _expected: int = 0
    _added: int = 0
    _parts: dict[tuple[str, int | None], Entry] = field(default_factory=dict)

    @classmethod
    def of(cls, lines: Sequence[tuple[Entry, dict[str, Any]]]) -> "Tally":
        """Count a chord's entries, each of which comes with its fields."""
        tally, start, places = cls(), 0, {}
        for place, (entry, fields) in enumerate(lines):
            places[entry.id], tally.upto = place, entry.id
            tally.opened = tally.opened or fields.get("line") == "opened"
            if entry.kind is Kind.CLAIM:
                tally.claims.append(entry)
            elif fields.get("line") == "fired" and places.get(fields["upto"], -1) >= start:
                tally.after, start, tally.claims = fields["upto"], places[fields["upto"]] + 1, []
        previous = math.inf
        for entry, fields in lines[start:]:
            if fields and fields["line"] != "fired":
                tally._count(entry, fields)
                if fields["line"] != "opened":
                    tally.longest_silence = max(tally.longest_silence, entry.timestamp - previous)
                previous = entry.timestamp
        return tally

    def _count(self, entry: Entry, fields: dict[str, Any]) -> None:
        match fields["line"]:
            case "opened":
                self._expected = fields["size"]
            case "size":
                self._size = fields["size"]
            case "structure":
                self.structure = entry
            case "added":
                self._added += 1
            case "part":
                # A member that is delivered twice counts once, with its first result.
                self._parts.setdefault((fields["task"], fields["position"]), entry)

    @property
    def missing(self) -> int:
        """How many members have yet to report, at least."""
        if self._size is None:
            return max(1, self._expected - len(self._parts))
        return max(0, self._size + self._added - len(self._parts))

    @property
    def parts(self) -> list[tuple[str, Entry]]:
        """The task ID and the entry of each member, in the header's order."""
        members = sorted(self._parts, key=lambda each: math.inf if each[1] is None else each[1])
        return [(each[0], self._parts[each]) for each in members]
