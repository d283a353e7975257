"""The thread that keeps this process's journal: it notes what was settled, and sweeps that away.

Every step here can be repeated, so one that fails is just tried again. Any thread may call the
public methods. `_lock` guards the account, and no I/O happens under it.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Set
from functools import partial

from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import Stranding
from kubemq_celery_common.timings import timings

from .._model import journal
from .._model.channels import journal_channel
from .._registry.duty import Duty
from .._registry.member import Member
from .._store.bundles import entries_in, rewritten
from .._store.queues import Queues
from .replay import JournalReader, Returner, replay

#: Settlements gather for this long after a note, so that a busy worker writes few.
_GATHER = 0.02
#: The server keeps removed messages on its disk, so a sweep only spares a rescuer their reading.
#: It waits for this many spent ones, and for this many if it must write held ones again.
_WORTH_A_SWEEP, _WORTH_A_REWRITE = 1000, 10_000


class Keeper:
    def __init__(self, server: Queues, member: Member) -> None:
        self._server, self._member = server, member
        self._channel = journal_channel(member.seat)
        self._reader = JournalReader(server, self._channel, member.raise_if_failed)
        self._lock = threading.Lock()
        self._account = journal.Account()
        #: Each is called about once a beat on this thread, and may call the server.
        self.chores: list[Callable[[], object]] = []
        self._is_used = self._resting = False
        self._spent = 0
        self._next_chores = 0.0
        #: When to go through the whole journal: for strays, and before the server forgets.
        self._strays_due, self._renewal_due = math.inf, math.inf
        self._duty = Duty("journal", self._step)

    def start(self) -> None:
        self._duty.start()

    def inherit(self, former: "Keeper | None") -> None:
        """Return what a failed connection of this process left in the journal."""
        returner = Returner(self._server, settled=former.spent() if former else ())
        replay(self._server, self._reader, returner, crashed=False)
        self.look_for_strays(timings.lease)

    def spent(self) -> set[str]:
        with self._lock:
            return self._account.sizes.keys() - self._account.held

    def use(self) -> None:
        """Say that dispatchers may write to the journal from now on."""
        if not self._is_used:
            self._is_used, self._renewal_due = True, self._next_renewal()

    def hold(self, entries: list[Message]) -> list[Message]:
        """Enter the entries of a share, and return those that are for a consumer."""
        hold = partial(self._account.hold, bundled=len(entries))
        with self._lock:
            return [each for each in entries if hold(journal.identity(each), len(each.body))]

    def settle(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                self._account.settle(key)
                self._spent += 1
        if not self._resting:
            self._duty.wake()

    def disown(self, keys: Iterable[str]) -> None:
        """Leave held entries for a sweep to return."""
        with self._lock:
            self._account.forget(keys)
        self.look_for_strays(0)

    def look_for_strays(self, delay: float) -> None:
        """Sweep after that many seconds, by when any share that is on its way has landed."""
        self.use()
        due = time.monotonic() + delay
        self._strays_due = due if self._strays_due == math.inf else max(self._strays_due, due)
        self._duty.wake()

    def write_notes(self) -> None:
        with self._lock:
            keys = set(self._account.unnoted)
        if keys:
            self._server.client.send(journal.note(self._channel, keys))
            with self._lock:
                self._account.noted(keys)

    def close(self) -> bool:
        """Return whether the journal is known to be empty, and to stay so."""
        self._duty.stop()
        if self._member.is_seated(self._member.address):
            self.write_notes()
        if self._member.error or not self._is_used:
            return not self._is_used
        may_grow = time.monotonic() < self._strays_due < math.inf
        return self._sweep_all() and not (may_grow or self._account.held)

    def _step(self, duty: Duty) -> None:
        if self._member.error:
            return duty.wait()
        self.write_notes()
        if time.monotonic() >= self._next_chores:
            self._next_chores = time.monotonic() + timings.beat
            for chore in self.chores.copy():
                chore()
        try:
            self._sweep_if_due()
        except Stranding as error:
            self._member.fail(error)  # The journal is the salvager's now.
        self._resting = True
        duty.sleep(_GATHER)
        self._resting = False
        if not self._account.unnoted:
            duty.wait(timings.beat)

    def _sweep_if_due(self) -> None:
        now, counted, in_front, is_heavy = time.monotonic(), 0, 0, False
        if self._spent >= _WORTH_A_SWEEP:
            with self._lock:
                counted, in_front = self._spent, self._account.spent_in_front()
                is_heavy = not in_front and self._account.outweighs_held(_WORTH_A_REWRITE)
        if is_heavy or now >= min(self._strays_due, self._renewal_due):
            is_clean = self._sweep_all()
            self._renewal_due = self._next_renewal()
            if self._strays_due <= now:
                self._strays_due = math.inf if is_clean else now + timings.again
        elif in_front:
            self._sweep_front(in_front)
        if counted:  # Only now, so that a sweep that fails is tried again.
            with self._lock:
                self._spent -= counted

    def _next_renewal(self) -> float:
        return time.monotonic() + self._server.settings.server_retention / 4

    def _sweep_front(self, count: int) -> None:
        """Remove that many spent bundles and notes, or fewer if one is not spent."""
        while count > 0 and not self._duty.stopping:
            self._reader.expect(count)
            page, spent, gone = self._reader.peek(count), [], []
            verdicts: Set[str] = set()
            for message in page:
                keys = [
                    journal.identity(e) for e in entries_in([message]) if not journal.is_note(e)
                ]
                with self._lock:
                    verdicts = set(map(self._account.state_of, keys)) - {"spent"}
                if verdicts:
                    break
                spent.append(message)
                gone += keys
            count -= len(spent)
            if spent:
                self._reader.remove(spent)
                self._reader.finish()
                with self._lock:
                    self._account.forget(gone)
                self.write_notes()
            if "stray" in verdicts:  # Unless its share is only late.
                self.look_for_strays(timings.lease)
            if verdicts or not page:
                return

    def _sweep_all(self) -> bool:
        """Write held entries again, and return strays. Return False if one had to stay."""
        gone, returner = self.spent(), Returner(self._server)
        for page in self._reader.pages():
            verdicts: dict[str, list[Message]] = {"held": [], "spent": [], "stray": []}
            with self._lock:
                for entry in returner.owed(entries_in(page)):
                    verdicts[self._account.judge(journal.identity(entry))].append(entry)
            refused = returner.send(verdicts["stray"], seen=False)
            self._server.send(rewritten(self._channel, verdicts["held"] + refused))
            gone.update(map(journal.identity, verdicts["spent"]))
        with self._lock:
            self._account.forget(gone)
        return not returner.refusals
