"""What is recorded about a chord, and what follows from it. No I/O."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, NamedTuple

from ._entries import LONGEST_LEASE, Entry, Kind

#: The fields that each kind of line must have.
_FIELDS: dict[str, dict[str, type | UnionType]] = {
    "expected": {"size": int},
    "size": {"size": int},
    "layout": {},
    "added": {"token": str},
    "part": {"task": str, "position": int | None, "page": str},
    "claim": {"token": str, "run": int, "lease": int | float},
    "fired": {"upto": int},
}


def line(what: str, payload: bytes = b"", **fields: object) -> bytes:
    """Make a line of the log: JSON, then the payload."""
    return json.dumps({"entry": what, **fields}).encode() + b"\n" + payload


def _fields_of(text: bytes) -> dict[str, Any] | None:
    """Return None for a line that this version would not write."""
    try:
        fields = {"page": "", **json.loads(text)}
        kinds = _FIELDS[fields["entry"]].items()
        return fields if all(isinstance(fields[name], kind) for name, kind in kinds) else None
    except (KeyError, RecursionError, TypeError, ValueError):
        return None


class Part(NamedTuple):
    task_id: str
    position: int | None
    #: The member's state and result, in the result serializer's encoding.
    payload: bytes
    #: In the shared layout: where the payload is instead, if it is large.
    page: str = ""

    def to_line(self) -> bytes:
        where = {"page": self.page} if self.page else {}
        return line("part", self.payload, task=self.task_id, position=self.position, **where)


@dataclass
class Tally:
    """The latest run of a chord. A frozen chord may be applied more than once."""

    #: The sequence numbers that the run before ended at, and that this one was read up to.
    run: int = 0
    upto: int = 0
    size: int | None = None
    #: The header's encoded structure, if it has groups inside.
    layout: bytes = b""
    #: In the shared layout: the token of the member that may fire.
    claimant: str = ""
    _claim_ends: float = 0.0
    _expected: int = 0
    _added: set[str] = field(default_factory=set)
    _parts: dict[tuple[str, int | None], Part] = field(default_factory=dict)

    @classmethod
    def of(cls, log: Iterable[Entry]) -> "Tally":
        tally = cls()
        lines: list[tuple[Entry, dict[str, Any], bytes]] = []
        for entry in log:
            tally.upto = entry.sequence
            text, _, payload = entry.body.partition(b"\n")
            if entry.kind is not Kind.MARKER and (fields := _fields_of(text)):
                lines.append((entry, fields, payload))
        ends = (min(f["upto"], each.sequence) for each, f, _ in lines if f["entry"] == "fired")
        tally.run = max(ends, default=0)
        for entry, fields, payload in lines:
            if entry.sequence > tally.run:
                tally._count(fields, payload, entry.timestamp)
        return tally

    def _count(self, fields: dict[str, Any], payload: bytes, timestamp: float) -> None:
        match fields["entry"]:
            case "expected":
                self._expected = fields["size"]
            case "size":
                self.size = fields["size"]
            case "layout":
                self.layout = payload
            case "added":
                self._added.add(fields["token"])
            case "part":
                # A member that is delivered twice counts once, with its first result.
                part = Part(fields["task"], fields["position"], payload, fields["page"])
                self._parts.setdefault(part[:2], part)
            case "claim" if fields["run"] == self.run:
                if fields["token"] == self.claimant or timestamp >= self._claim_ends:
                    lease = min(max(0, fields["lease"]), LONGEST_LEASE)
                    self.claimant, self._claim_ends = fields["token"], timestamp + lease

    def put(self, part: Part) -> None:
        self._parts[part[:2]] = part

    @property
    def missing(self) -> int:
        """How many members have yet to report, at least."""
        if self.size is None:
            return max(1, self._expected - len(self._parts))
        return max(0, self.size + len(self._added) - len(self._parts))

    @property
    def parts(self) -> list[Part]:
        return sorted(
            self._parts.values(),
            key=lambda part: math.inf if part.position is None else part.position,
        )
