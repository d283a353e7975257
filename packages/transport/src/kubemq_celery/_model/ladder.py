"""Where a message waits for its ETA.

The server holds back at most 1024 delayed messages, across all queues, and later ones wait behind
those however soon they are due. So only short countdowns use its native delay. Any other message
steps down a ladder of plain channels. Each rung has a fixed wait, so its oldest message is always
the next to move, and no wait comes near the server's retention.
"""

from typing import NamedTuple

from kubemq_celery_common.timings import timings

from .channels import LAST_RUNG, RUNGS

_STEP = 4


class Ladder(NamedTuple):
    native: float
    #: A message leaves the numbered rungs at least this long before it is due.
    margin: float
    waits: tuple[float, ...]

    @classmethod
    def within(cls, max_delay: int, retention: float) -> "Ladder":
        # Retention cannot be asked for, but a server keeps a message as long as it would delay one.
        longest = min(max(max_delay, 1), retention / 3)
        native = min(timings.native_delay, max_delay, longest)
        first = max(native * 2 / 3, 0.5)
        waits = {min(first * _STEP**rung, longest) for rung in range(RUNGS)}
        return cls(native, native / 3, tuple(sorted(waits)))

    def fits_native(self, remaining: float) -> bool:
        return remaining < int(self.native) + 0.5

    def rung_for(self, remaining: float) -> int | None:
        """Return the rung for a message due in `remaining` seconds, or None for its queue."""
        if remaining <= timings.early_enough:
            return None
        fitting = sum(wait <= remaining - self.margin for wait in self.waits)
        return fitting - 1 if fitting else LAST_RUNG

    def leaves_at(self, rung: int, stored: float, due: float) -> float:
        if rung == LAST_RUNG:
            return min(
                stored + min(timings.early_enough, self.waits[0]), due - timings.early_enough / 2
            )
        return min(stored + self.waits[min(rung, len(self.waits) - 1)], due - self.margin)
