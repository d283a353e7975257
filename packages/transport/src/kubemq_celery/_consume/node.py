"""What all of a process's consumers on one server share: a seat, its journal and their threads.

A node lives from the first `acquire` to the last `release`. One whose connection fails is replaced
at the next `acquire`, by one that takes back the same seat and returns what its journal had.
"""

import contextlib
import logging
import os
import secrets
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.events import unpack
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import Stranding

from .._dispatch.dispatcher import Dispatcher
from .._journal.keeper import Keeper
from .._maintenance.service import Maintenance
from .._model.credit import Share
from .._model.records import Record
from .._model.routing import QueueSpec
from .._model.settings import TransportSettings
from .._registry.claims import Claims
from .._registry.member import Member
from .._store.counts import Report
from .._store.queues import Queues
from .deliveries import Delivery

logger = logging.getLogger(__name__)


class Consumer(Protocol):
    acks: bool

    def wanted(self) -> dict[str, QueueSpec]: ...
    def report(self) -> tuple[set[str], Counter[str]]: ...
    def give_up(self, channel: str) -> Delivery | None: ...
    def on_share(self, share: Share, entries: list[Message]) -> bool: ...
    def on_beat(self) -> None: ...
    def do_chores(self) -> None: ...


@dataclass
class _Slot:
    """What a process remembers from one node to the next. Its lock is held to start or end one."""

    process: str = field(default_factory=lambda: secrets.token_hex(4))
    lock: threading.Lock = field(default_factory=threading.Lock)
    node: "Node | None" = None


_slots: dict[tuple[int, TransportSettings], _Slot] = {}


def acquire(server: Queues) -> "Node":
    slot = _slots.setdefault((os.getpid(), server.settings), _Slot())
    with slot.lock:
        while not (node := slot.node) or node.member.error:
            if node:
                node.close()
            slot.node = Node(server, slot, node)
            with contextlib.suppress(
                Stranding
            ):  # Its journal is retired, so it takes another seat.
                slot.node.start()
        node.users += 1
    return node


class Node:
    def __init__(self, server: Queues, slot: _Slot, former: "Node | None") -> None:
        self.server, self._slot = server, slot
        self.users, self._is_closed = 0, False
        self.receivers: list[Consumer] = []
        self._serves: dict[str, Record] = {}
        self._former: Keeper | None = former.keeper if former else None
        seat = former.member.seat if former else 0
        member = Member(server.client, server.registry, slot.process, seat)
        self.member: Member = member
        self.claims = Claims(member)
        self.keeper: Keeper = Keeper(server, member)
        self.maintenance = Maintenance(server, self.claims)
        self._dispatcher = Dispatcher(server, self.claims, self._wanted)
        member.handlers.update(share=self._on_share, void=self._on_void, status=self._on_status)

    def start(self) -> None:
        former, self._former = self._former, None
        try:
            if self.member.inherits and self.server.registry.find("serves", str(self.member.seat)):
                self.keeper.inherit(former)
        except BaseException as error:
            self.member.fail(error if isinstance(error, Exception) else KubeMQError(repr(error)))
            self.close()
            raise
        self.keeper.start()
        self.maintenance.start()

    def release(self) -> None:
        with self._slot.lock:
            self.users -= 1
            if not self.users:
                self.close()

    def attach(self, receiver: Consumer) -> None:
        self.receivers.append(receiver)
        self.member.on_beat.append(receiver.on_beat)
        self.keeper.chores.append(receiver.do_chores)

    def detach(self, receiver: Consumer) -> None:
        self.receivers.remove(receiver)
        self.member.on_beat.remove(receiver.on_beat)
        self.keeper.chores.remove(receiver.do_chores)
        self.review()

    def serve(self, queue: str) -> None:
        """Put on record that the journal may have a queue's messages, before it can."""
        if queue not in self._serves:
            self.server.registry.put(record := Record("serves", str(self.member.seat), (queue,)))
            self.server.registry.keep(record)
            self._serves[queue] = record
            self.keeper.use()

    def review(self) -> None:
        """Say that the queues which its receivers want have changed."""
        self._dispatcher.review()
        self.member.wake()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, is_clear, registry = True, False, self.server.registry
        self.maintenance.stop()
        with contextlib.suppress(KubeMQError):  # Its claims go with the seat.
            self._dispatcher.stop()
        registry.release(*self._serves.values())
        try:
            try:
                if self.keeper.close() and not self.member.error:
                    registry.remove(*registry.find("serves", str(self.member.seat)))
                    is_clear = True
            finally:
                self.member.leave(clear=is_clear)
        except KubeMQError as error:
            logger.debug("Leaving a seat to be rescued: %s", error)

    def _wanted(self) -> dict[str, QueueSpec]:
        return {key: spec for each in self.receivers.copy() for key, spec in each.wanted().items()}

    def _on_share(self, sender: str, fields: Any, body: bytes) -> None:
        share, entries = Share(*fields), unpack(body) if body else []
        if not any(each.on_share(share, entries) for each in self.receivers.copy()) and entries:
            self.keeper.look_for_strays(0)

    def _on_void(self, sender: str, keys: list[str], _: bytes) -> None:
        """These copies were made, but their originals stayed on the queue."""
        self.keeper.settle(keys)

    def _on_status(self, sender: str, *_: object) -> None:
        reports = [each.report() for each in self.receivers.copy()]
        report = Report(
            any(each.acks for each in self.receivers.copy()),
            sorted({channel for consumed, _ in reports for channel in consumed}),
            sum((held for _, held in reports), Counter()),
            self._dispatcher.oldest(),
            self.server.settings.server_retention,
        )
        self.member.tell(sender, "report", report)
