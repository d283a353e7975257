"""Emptying a dead consumer's journal: what it still owed goes back to the queue.

The caller holds the lease's lock. A message is removed only after its copy is stored, and a note
only after every message, so the next consumer can take over from any point.
"""

import logging

from kubemq_celery_common import Refused
from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .._model.journal import identity, is_note, noted
from .._store.journal import Journal
from .._store.pager import Page, Pager
from .._store.queues import Queues
from .duty import Duty

logger = logging.getLogger(__name__)


class Replay:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._reported: set[str] = set()

    def run(
        self, duty: Duty, pager: Pager, journal: Journal, depth: int | None, crashed: bool
    ) -> bool:
        """Return whether every entry that could be read is gone."""
        # Notes come after their messages, so read everything before returning anything.
        settled: set[str] = set()
        order: dict[str, None] = {}
        notes = rotated = 0
        for page, last in journal.walk(pager, depth or 0):
            settled |= noted(page.messages)
            order.update((identity(each), None) for each in page.messages if not is_note(each))
            owed = [key for key in order if key not in settled]
            # Tasks start in order, so the oldest was running. Only it is blamed for a crash.
            blamed = owed[0] if owed and crashed else ""
            if last and not rotated:
                kept = self._return(duty, journal, page, settled, blamed)
                page.move(kept, journal.channel)
                if not kept:
                    page.ack([each for each in page.messages if is_note(each)])
            else:
                page.move(page.messages, journal.channel)
                rotated += len(page.messages)
        if rotated:
            kept = []
            for page, _ in journal.walk(pager, rotated):
                stuck = self._return(duty, journal, page, settled, blamed)
                page.move(stuck + (noting := list(filter(is_note, page.messages))), journal.channel)
                kept, notes = kept + stuck, notes + len(noting)
            for page, _ in () if kept else journal.walk(pager, notes):
                page.ack(list(filter(is_note, page.messages)))
        if returned := len(owed) - len(kept):
            logger.warning(
                "Returned %d message(s) of a lost consumer to %r", returned, journal.queue
            )
        return not kept

    def _return(
        self, duty: Duty, journal: Journal, page: Page, settled: set[str], blamed: str
    ) -> list[Message]:
        """Settle a page's messages, and return those that must stay."""
        messages = [each for each in page.messages if not is_note(each)]
        page.ack([each for each in messages if identity(each) in settled])
        owed = [each for each in messages if identity(each) not in settled]
        kept = []
        # The blamed one goes last, so that the others get past a task that kills its worker.
        for message in sorted(owed, key=lambda each: identity(each) == blamed):
            if duty.stopping or not self._resend(journal, message, identity(message) == blamed):
                kept.append(message)
            else:
                page.ack([message])
                page.confirm()
        return kept

    def _resend(self, journal: Journal, message: Message, failed: bool) -> bool:
        try:
            self._queues.resend(journal.queue, env.redelivery(message, failed=failed))
        except Refused as error:
            if identity(message) not in self._reported:
                self._reported.add(identity(message))
                logger.error(
                    "A lost consumer's message %r stays on %r, and will be tried again: %s",
                    env.name_of(message),
                    journal.channel,
                    error,
                )
            return False
        return True
