"""The dispatcher's end of each line: how much credit a consumer has left, and what it was told."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kubemq_celery_common.messages import Message
from kubemq_celery_common.timings import timings

from .._model.credit import Mode, Share, Want
from .._registry.member import Member


@dataclass(eq=False)
class Taker:
    address: str
    line: str
    spent: int
    messages: int
    limit: int = 0
    mode: Mode = "once"
    queues: list[str] = field(default_factory=list)
    #: Its last want was sent no earlier than this.
    heard: float = 0.0
    #: The number of the last page that it had a share of.
    served: int = -1
    told_busy: bool = False

    @property
    def room(self) -> int:
        return max(self.limit - self.spent, 0)

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.heard + timings.lease


class Takers:
    """It belongs to the dispatcher's thread. `is_busy` gives None for another process's queue."""

    def __init__(self, member: Member, is_busy: Callable[[str], bool | None]) -> None:
        self._member, self._is_busy = member, is_busy
        self._by_line: dict[str, Taker] = {}
        self._by_queue: dict[str, dict[Taker, None]] = {}
        #: Those that may be due an answer, and for each whether it is due one in any case.
        self._to_answer: dict[Taker, bool] = {}

    def of(self, channel: str) -> list[Taker]:
        return list(self._by_queue.get(channel, ()))

    def hear(self, sender: str, want: Want, heard: float) -> Taker:
        if not (taker := self._by_line.get(want.line)):
            taker = self._by_line[want.line] = Taker(sender, want.line, want.spent, want.messages)
        taker.limit, taker.mode, taker.heard = want.limit, want.mode, heard
        if want.queues is not None and want.queues != taker.queues:
            self._set_queues(taker, want.queues)
        # The wants that name the queues come once a beat. The answer shows any lost share.
        self._to_answer[taker] = want.queues is not None or self._to_answer.get(taker, False)
        return taker

    def give(self, taker: Taker, channel: str, bundle: Message, count: int, more: bool) -> None:
        """Unless `more` are waiting, a taker whose credit stands need not lend any beyond that."""
        taker.spent += count
        taker.messages += count
        is_idle = taker.mode == "standing" and not more
        self._tell(taker, {False} if is_idle else self._states(taker), channel, bundle.body)

    def spend_rest(self, taker: Taker) -> None:
        taker.spent = max(taker.spent, taker.limit)
        self._to_answer[taker] = True

    def reconsider(self, channel: str) -> None:
        """Note that a queue may have become busy or idle."""
        for taker in self._by_queue.get(channel, ()):
            if taker.mode != "standing":
                self._to_answer.setdefault(taker, False)

    def answer(self) -> None:
        due, self._to_answer = self._to_answer, {}
        for taker, is_due in due.items():
            states = self._states(taker)
            is_kept = {"standing": True, "once": True in states, "sure": states != {None}}
            if taker.room and not (taker.queues and is_kept[taker.mode]):
                taker.spent, is_due = taker.limit, True
            if is_due or (True in states and not (taker.told_busy or taker.room)):
                self._tell(taker, states)
            if not taker.queues:
                self._by_line.pop(taker.line, None)

    def forget_silent(self) -> None:
        for taker in list(self._by_line.values()):
            if time.monotonic() > taker.heard + timings.again:
                self._set_queues(self._by_line.pop(taker.line), [])

    def _set_queues(self, taker: Taker, queues: list[str]) -> None:
        for channel in taker.queues:
            del self._by_queue[channel][taker]
            if not self._by_queue[channel]:
                del self._by_queue[channel]
        taker.queues = queues
        for channel in queues:
            self._by_queue.setdefault(channel, {})[taker] = None

    def _states(self, taker: Taker) -> set[bool | None]:
        return set(map(self._is_busy, taker.queues))

    def _tell(
        self, taker: Taker, states: set[bool | None], channel: str = "", body: bytes = b""
    ) -> None:
        taker.told_busy, serving = True in states, bool(states - {None})
        share = Share(taker.line, taker.spent, taker.messages, taker.told_busy, serving, channel)
        self._member.tell(taker.address, "share", share, body)
