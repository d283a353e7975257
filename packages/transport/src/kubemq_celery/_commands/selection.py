"""The one way to find, among waiting, scheduled or dead tasks, those that a command is about.

The server shows only the head of a channel. To see past that, we move each message to where it now
belongs: a scheduled one down its ladder, and any other to the tail of its own channel, until all
have come round in their order. A message is removed only after its copy is stored.
"""

import contextlib
import fnmatch
import hashlib
import json
import math
import sqlite3
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from kombu.serialization import prepare_accept_content

from kubemq_celery_common.copies import moved
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import PAGE

from .._maintenance.renewer import Round
from .._model import envelope as env
from .._model.channels import LAST_RUNG, RUNGS, delay_channel
from .._model.routing import QueueSpec
from .._store import counts
from .._store.readers import QueueReader, Visitor
from .connecting import known_queues
from .output import Progress
from .summary import Task

Shelf = Literal["waiting", "scheduled", "dead"]
#: Deals with some tasks, and returns those that may now be removed.
Action = Callable[[list[Task]], list[Task]]

_LONGEST_PEEK = 1024


@dataclass
class Selector:
    """A task must fit each of these that is given."""

    patterns: set[str] = field(default_factory=set)
    ids: set[str] = field(default_factory=set)
    queues: list[str] = field(default_factory=list)
    limit: float = math.inf

    def fits(self, task: Task) -> bool:
        name = task.name or ""
        return (
            (not self.queues or task.queue in self.queues)
            and (not self.ids or task.id in self.ids)
            and (not self.patterns or any(_is_named(name, each) for each in self.patterns))
        )


def _is_named(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


class Selection:
    """Used once: to `read`, to `change`, or to do one after the other. It must be closed."""

    def __init__(self, app: Any, visitor: Visitor, shelf: Shelf, selector: Selector) -> None:
        self._visitor, self._server = visitor, visitor.server
        self._shelf, self._selector = shelf, selector
        self._accept = prepare_accept_content(app.conf.accept_content)
        self._queues = [self._server.settings.dead_letters]
        if shelf != "dead":
            self._queues = selector.queues or known_queues(app, self._server)
        self._progress = Progress()
        self._was_read = False
        #: The IDs that were asked for and have not been met.
        self.not_found = set(selector.ids)
        # It is a temporary file, so memory stays flat however many tasks there are.
        self._seen = sqlite3.connect("")
        self._seen.execute("CREATE TABLE seen (key BLOB UNIQUE, body BLOB, rest TEXT)")

    def close(self) -> None:
        self._progress.close()
        self._seen.close()

    def total(self) -> int | None:
        """Count all that is in the places that it looks in, selected or not."""
        found = counts.depths(self._server, dict(self._channels()), self._visitor).values()
        return None if None in found else sum(filter(None, found))

    def read(self) -> Iterator[Task]:
        """Yield each selected task once, whatever the limit. No claim is held while it yields."""
        self._was_read, given, unfinished = True, 0, set()
        places = list(self._channels())
        for channel, queue in places[::-1] if self._shelf == "scheduled" else places:
            with self._visitor.channel(queue, channel) as reader:
                page, is_all = self._look(reader)
            self._note(queue, page)
            unfinished |= set() if is_all else {channel}
            given += yield from self._noted_since(given)
            if not is_all and self._shelf != "scheduled":  # Its rest comes before the next one's.
                self._go_round(queue, channel, self._note)
                given += yield from self._noted_since(given)
        # A scheduled task only ever moves down, so a second look from the top misses none.
        for channel, queue in self._channels() if self._shelf == "scheduled" else ():
            self._go_round(queue, channel, self._note, look=channel not in unfinished)
            given += yield from self._noted_since(given)

    def change(
        self, action: Action, after: Callable[[list[Task]], object] = bool, page: int = PAGE
    ) -> int:
        """Remove the selected tasks that `action` lets go, and return how many there were.

        After a `read`, only tasks that it met are touched. `after` hears of each removal.
        """
        done, self.not_found = 0, set(self._selector.ids)

        def choose(queue: str, messages: list[Message]) -> list[Task]:
            tasks = [e for e in self._selected(queue, messages) if self._may_touch(e)]
            return tasks[: int(min(len(tasks), self._selector.limit - done))]

        def act(queue: str, messages: list[Message]) -> list[Task]:
            nonlocal done
            gone = action(chosen) if (chosen := choose(queue, messages)) else []
            done += len(gone)
            self.not_found.difference_update(each.id for each in chosen)
            return gone

        def is_finished() -> bool:
            return done >= self._selector.limit or bool(self._selector.ids and not self.not_found)

        for channel, queue in self._channels():
            if is_finished():
                break
            self._go_round(queue, channel, act, look=True, after=after, stop=is_finished, most=page)
        return done

    def _channels(self) -> Iterator[tuple[str, str]]:
        """Yield the channels with their queues, in the order that their tasks move or run."""
        server = self._server
        if self._shelf != "scheduled":
            yield from ((c, q) for q in self._queues for c in server.levels(QueueSpec(q)))
            return
        for rung in range(RUNGS - 1, LAST_RUNG - 1, -1):
            server.registry.catch_up()
            channels = ((delay_channel(queue, rung), queue) for queue in self._queues)
            yield from [each for each in channels if each[0] in server.rungs(each[1])]

    def _look(self, reader: QueueReader) -> tuple[list[Message], bool]:
        """Peek at as much as the server shows, and tell whether that is all."""
        depth = reader.client.depths([reader.channel]).get(reader.channel)
        reader.expect(most := min(depth.waiting + 1 if depth else PAGE, _LONGEST_PEEK))
        page = reader.peek(most + 1)
        return page, not page or reader.shows_end

    def _go_round(
        self,
        queue: str,
        channel: str,
        visit: Callable[[str, list[Message]], list[Task]],
        *,
        look: bool = False,
        after: Callable[[list[Task]], object] = bool,
        stop: Callable[[], bool] = bool,
        most: int = PAGE,
    ) -> None:
        """Show `visit` every message of a channel, and remove those that it returns."""
        server, is_rung = self._server, self._shelf == "scheduled"
        with self._visitor.channel(queue, channel) as reader, contextlib.ExitStack() as stack:
            if look:
                page, is_all = self._look(reader)
                if is_all and visit == self._note:
                    visit(queue, page)
                if is_all and (visit == self._note or not self._selected(queue, page)):
                    return
            is_moving = False
            for page in reader.pages(most):
                reader.before_take()
                gone = visit(queue, page)
                leaving = {id(each.message) for each in gone}
                staying = [each for each in page if id(each) not in leaving]
                # Once one task has gone to the tail, all must follow it to keep their order.
                is_last = stop() and not is_moving
                if is_last and all(id(each) in leaving for each in page[: len(gone)]):
                    page, staying = page[: len(gone)], []
                if is_rung:
                    server.send(server.ladders.moved_down(queue, staying))
                elif staying:
                    if not is_moving:
                        stack.enter_context(Round(server, queue))
                    is_moving, is_last = True, False
                    server.send(moved(each, channel) for each in staying)
                reader.remove(page)
                reader.finish()
                after(gone)
                self._progress.add(len(page))
                if is_last:
                    return

    def _selected(self, queue: str, messages: list[Message]) -> list[Task]:
        now = self._server.client.now()
        kept = (each for each in messages if not env.is_lapsed_letter(each, now))
        origin = None if self._shelf == "dead" else queue
        return list(filter(self._selector.fits, (Task(e, origin, self._accept) for e in kept)))

    def _note(self, queue: str, messages: list[Message]) -> list[Task]:
        tasks = self._selected(queue, messages)
        self.not_found.difference_update(each.id for each in tasks)
        rows = (
            (_key(e), e.message.body, json.dumps([e.queue, e.message.tags, e.message.timestamp]))
            for e in tasks
        )
        self._seen.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?, ?)", rows)
        return []

    def _noted_since(self, count: int) -> Generator[Task, None, int]:
        rows = self._seen.execute("SELECT body, rest FROM seen WHERE rowid > ?", [count])
        given = 0
        for body, rest in rows:
            queue, tags, timestamp = json.loads(rest)
            yield Task(Message("", body, tags, timestamp=timestamp), queue, self._accept)
            given += 1
        return given

    def _may_touch(self, task: Task) -> bool:
        query = "SELECT 1 FROM seen WHERE key = ?"
        return not self._was_read or bool(self._seen.execute(query, [_key(task)]).fetchone())


def _key(task: Task) -> bytes:
    """Each publish has a delivery tag of its own in the body, and a move changes neither."""
    message = task.message
    died = message.tags.get(env.DEAD_AT, "").encode(errors="replace")
    return hashlib.blake2b(message.body + died, digest_size=16).digest()
