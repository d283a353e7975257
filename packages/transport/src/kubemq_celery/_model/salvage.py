"""Which messages of a retired channel have been copied, in a form that fits the registry."""

import bisect
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from kubemq_celery_common.messages import Message


@dataclass
class Progress:
    #: The first and last sequence number of each run, in order.
    runs: list[list[int]] = field(default_factory=list)
    #: Nothing that was stored after this time has been copied.
    until: float = 0.0
    #: How many of the channel's messages are pads or have been copied, for counts.
    spent: int = 0

    @classmethod
    def load(cls, text: str) -> "Progress":
        try:
            runs, until, spent = json.loads(text)
            return cls([[int(first), int(last)] for first, last in runs], float(until), int(spent))
        except (ArithmeticError, RecursionError, TypeError, ValueError):
            return cls()  # At worst, messages are copied again.

    def dump(self) -> str:
        return json.dumps([self.runs, self.until, self.spent])

    @property
    def missing(self) -> int:
        """Count the messages that are known to lie between those that were copied."""
        copied = sum(last - first + 1 for first, last in self.runs)
        return self.runs[-1][1] - self.runs[0][0] + 1 - copied if self.runs else 0

    def is_new(self, message: Message) -> bool:
        index = bisect.bisect(self.runs, message.sequence, key=lambda run: run[0]) - 1
        if index < 0 or message.sequence > self.runs[index][1]:
            return True
        if message.timestamp > self.until:  # The server dropped the channel, and counts anew.
            self.runs.clear()
        return not self.runs

    def close_gaps(self) -> None:
        """Say that the missing messages are not on the channel at all."""
        self.runs = [[self.runs[0][0], self.runs[-1][1]]] if self.runs else []

    def add(self, sequences: Iterable[int], until: float) -> None:
        merged: list[list[int]] = []
        for first, last in sorted([*self.runs, *([each, each] for each in sequences)]):
            if merged and first <= merged[-1][1] + 1:
                merged[-1][1] = max(merged[-1][1], last)
            else:
                merged.append([first, last])
        self.runs, self.until = merged, max(self.until, until)
