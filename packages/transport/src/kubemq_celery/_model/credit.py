"""How a consumer tells dispatchers how many messages it has room for.

A consumer has a *line* to each process that dispatches any of its queues. It sends *wants* down the
line and gets *shares* back. Both carry running totals, so one that is lost is made good by the
next. Credit is never taken back: the dispatcher spends it, on messages or on nothing.

With one line, credit stands until there is work. With several, the consumer lends only to a
dispatcher that has said it is busy, and what that cannot use at once is spent on nothing.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

#: With "sure", the dispatcher looks at the queues before it says that they have nothing.
Mode = Literal["standing", "once", "sure"]


class Want(NamedTuple):
    line: str
    mode: Mode
    #: The credit given so far, and the last totals that the consumer has heard of.
    limit: int
    spent: int
    messages: int
    #: The channels of its queues, or None if they are as before.
    queues: list[str] | None


class Share(NamedTuple):
    """The messages themselves come with it, and are already in the consumer's journal."""

    line: str
    spent: int
    messages: int
    #: Whether more are known to be waiting, and whether the sender dispatches any of the queues.
    busy: bool
    serving: bool
    queue: str = ""


@dataclass(eq=False)
class Line:
    dispatcher: str
    queues: list[str]
    mode: Mode = "once"
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    limit: int = 0
    spent: int = 0
    messages: int = 0
    busy: bool = False
    serving: bool = False

    @property
    def lent(self) -> int:
        return self.limit - self.spent

    def want(self, with_queues: bool = True) -> Want:
        queues = self.queues if with_queues else None
        return Want(self.id, self.mode, self.limit, self.spent, self.messages, queues)

    def hear(self, share: Share, count: int) -> bool:
        """Take in a share of `count` messages. Return False if an earlier one went missing."""
        complete = share.messages == self.messages + count
        self.spent, self.messages = min(share.spent, self.limit), share.messages
        self.busy, self.serving = share.busy, share.serving
        return complete


class Credit:
    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}

    @property
    def lent(self) -> int:
        return sum(line.lent for line in self.lines.values())

    def route(self, queues: Mapping[str, list[str]]) -> list[Line]:
        """Have a line to each of these dispatchers, for its queues. Return those that changed.

        A line that is no longer needed stays, with no queues, until its credit is spent.
        """
        changed, new = [], dict(queues)
        for line in [each for each in self.lines.values() if each.mode != "sure"]:
            if (wanted := new.pop(line.dispatcher, [])) != line.queues:
                line.queues, line.mode = wanted, "once"
                changed.append(line)
            if not (line.queues or line.lent):
                del self.lines[line.id]
        changed += [self.open(Line(*each)) for each in new.items()]
        return changed

    def open(self, line: Line) -> Line:
        self.lines[line.id] = line
        return line

    def lend(self, room: int, extra: int) -> list[Line]:
        """Lend out `room`, and `extra` for work that is waiting. Return the lines that changed."""
        lines = [each for each in self.lines.values() if each.queues and each.mode != "sure"]
        if len(lines) == 1:
            return [line for line in lines if self._top_up(line, room, extra)]
        free, changed = room + extra - self.lent, []
        asking = [each for each in lines if each.busy and not each.lent]
        for line in lines:
            share = -(-free // len(asking)) if line in asking and free > 0 else 0
            if share or line.mode == "standing":
                line.limit, line.mode, free = line.limit + share, "once", free - share
                changed.append(line)
            if share:
                asking.remove(line)
                self.lines[line.id] = self.lines.pop(line.id)  # The others come first next time.
        return changed

    def _top_up(self, line: Line, room: int, extra: int) -> bool:
        before = line.limit, line.mode
        # A want costs about as much as an empty task, so it waits until it adds a third to the
        # credit, or doubles it if the tasks are that quick.
        extra *= line.busy
        if (free := room + extra - self.lent) >= max(line.lent if extra else line.lent / 3, 1):
            line.limit += free
        line.mode = "standing" if self.lent <= room else "once"
        return (line.limit, line.mode) != before
