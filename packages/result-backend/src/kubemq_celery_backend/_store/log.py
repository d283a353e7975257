"""The log as its users see it: append an entry for a key, and read a key's entries.

It finds each key's shard and that shard's generation. When a dead reader turns up, it moves the
shard to a new generation, and salvages the old one on a thread.
"""

import atexit
import contextlib
import logging
import math
import random
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import replace

from kubemq_celery_common import AuthenticationFailed, ConnectionFailed, KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import TimedOut
from kubemq_celery_common.threads import Background

from .._format.entries import Entry, holder, in_order
from .._format.packs import SHARDS, ByKey, place_of
from .._settings import BackendSettings
from . import claims, directory
from .binders import Binders
from .cache import Cache
from .channel import PAD_SECONDS, DeadReader
from .directory import Directory, Standing
from .salvage import salvage
from .shard import Number, Shard

logger = logging.getLogger(__package__)

#: The largest body that goes in an inbox. A peek at 100 of them fits in a reply of 4 MB.
INLINE_BYTES = 32 * 2**10
#: A writer packs a shard each time that it has written this many entries or bytes to it.
PACK_ENTRIES, _PACK_BYTES = 256, 64 * 2**10
#: Seconds past the directory's lease within which a call on a shard still counts.
GRACE = 3.0
_CACHED_BYTES = 32 * 2**20


class Recovering(ConnectionFailed):
    """A crash of the server has hidden entries of a shard, and they are being salvaged."""


class Log:
    """One process's access to the log. Any thread may use it."""

    def __init__(self, client: Client, settings: BackendSettings) -> None:
        self.client, self._settings = client, settings
        self.directory = Directory(client, settings)
        self._binders = Binders(client, settings)
        self._unpacked: Cache[ByKey] = Cache(_CACHED_BYTES)
        self._shards: dict[tuple[int, Standing], Shard] = {}
        # It begins at random, so that processes that write little still do their share.
        self._packing_due = [random.random() for _ in range(SHARDS)]
        self._lock = threading.Lock()  # guards the field below
        self._salvagers: dict[int, Background] = {}

    def append(self, entry: Entry) -> None:
        """Store an entry, and return once the server has confirmed it. Call `tidy` soon after."""
        self._append(entry, draw=False)

    def append_and_draw(self, entry: Entry) -> Number | None:
        """Like `append`, and then draw a number above all that were drawn on the key's shard."""
        return self._append(entry, draw=True)

    def tidy(self, key: str) -> bool:
        """Do a writer's share of the packing, if any is due. Nothing is lost if that fails."""
        number = place_of(key).shard
        if is_due := self._packing_due[number] >= 1:
            self._packing_due[number] = 0
            try:
                with self._moving_if_dead(shard := self._shard(number)):
                    shard.tidy()
            except KubeMQError as error:
                logger.warning("Results are stored, but packing them has to wait: %s", error)
        return is_due

    def read(
        self, keys: Collection[str], since: float = math.inf, after: float = -math.inf
    ) -> tuple[ByKey, bool]:
        """Return the entries of keys of one shard, in no order, and whether those are all.

        They are as of some time after `since` by the monotonic clock, or else after this call.
        Entries that the server stamped before `after` may be left out.
        """
        number, since = place_of(next(iter(keys))).shard, min(since, time.monotonic())
        redialled = False
        while True:
            try:
                standing = self._standing(number)
                shard = self._shard(number, standing)
                with self._moving_if_dead(shard):
                    found = shard.read(keys, since, after, growing=not standing.complete)
                if self._is_current(shard):
                    return found, standing.complete
            except DeadReader:
                continue
            except ConnectionFailed as error:
                # The first call after a restart of the server can find the old connection.
                if redialled or isinstance(error, AuthenticationFailed | Recovering | TimedOut):
                    raise
                redialled = True

    def entries(self, key: str, since: float = math.inf) -> list[Entry]:
        """Return all of a key's entries, oldest first. `since` is as for `read`."""
        found, complete = self.read([key], since)
        if not complete:
            raise recovering()
        return in_order(found[key])

    def body_of(self, entry: Entry) -> bytes:
        """Return an entry's body, which is empty if the server has dropped it."""
        return self._binders.get(entry.slot) if entry.slot else entry.body

    def _append(self, entry: Entry, *, draw: bool) -> Number | None:
        number, drawn = place_of(entry.key).shard, None
        while True:
            shard = self._shard(number)
            if len(entry.body) > INLINE_BYTES:
                with contextlib.suppress(DeadReader), self._moving_if_dead(shard):
                    entry = replace(entry, body=b"", slot=shard.put_large(entry.body))
                continue
            message = entry.to_message(shard.inbox.name)
            if draw:
                drawn = shard.draw(message)
            else:
                self.client.send(message)
            if self._is_current(shard):
                break
        most = min(PACK_ENTRIES, self.client.most_in_a_read() * 2 // 3 + 1)
        self._packing_due[number] += max(1 / most, len(entry.body) / _PACK_BYTES)
        return drawn

    def _standing(self, number: int) -> Standing:
        standing = self.directory.standing(number)
        if not standing.complete:
            self._start_salvaging(number)
            standing = self.directory.standing(number, within=directory.LEASE / 15)
        return standing

    def _shard(self, number: int, standing: Standing | None = None) -> Shard:
        standing = standing or self._standing(number)
        # What was read while a shard was incomplete must not be used afterwards.
        if not (shard := self._shards.get((number, standing))):
            shard = self._shards.setdefault((number, standing), self._new(number, standing[0]))
        return shard

    def _new(self, number: int, generation: int) -> Shard:
        return Shard(self.client, self._settings, self._binders, self._unpacked, number, generation)

    def _is_current(self, shard: Shard) -> bool:
        """Tell whether a call that has just ended was on channels that are still in use."""
        standing = self.directory.standing(shard.number, within=directory.LEASE + GRACE)
        return standing.generation == shard.generation

    @contextlib.contextmanager
    def _moving_if_dead(self, shard: Shard) -> Iterator[None]:
        try:
            yield
        except DeadReader as error:
            standing = self.directory.standing(shard.number, within=0)
            if standing.generation == shard.generation:
                # Each move takes new channels, so they must not follow each other without end.
                if self.client.now() < standing.moved + 2 * directory.LEASE:
                    raise recovering() from error
                logger.warning("%s. Its results are being brought to new channels.", error)
                shard.close()
                moved = Standing(shard.generation + 1, standing.salvaged, self.client.now())
                self.directory.record(shard.number, moved)
            self._start_salvaging(shard.number)
            raise

    def _start_salvaging(self, number: int) -> None:
        def run() -> None:
            try:
                self._salvage(number, thread)
            finally:
                atexit.unregister(thread.stop)
                del self._salvagers[number]

        def on_death(error: Exception) -> None:
            logger.warning("Salvaging results has stopped, until they are next used: %r", error)

        with self._lock:
            if number not in self._salvagers:
                thread = Background("salvage", run, on_death)
                self._salvagers[number] = thread
                atexit.register(thread.stop)
                thread.start()

    def _salvage(self, number: int, thread: Background) -> None:
        """Run until the shard is complete, whichever process does the work."""
        while not thread.stopping:
            try:
                standing = self.directory.standing(number, within=directory.LEASE / 3)
                if standing.complete:
                    break
                # By then, every process has learnt of the move.
                wait = standing.moved + directory.LEASE + GRACE + PAD_SECONDS - self.client.now()
                if wait <= 0:
                    self._salvage_if_first(number, standing, thread)
            except (DeadReader, Recovering):
                pass  # Another crash has struck the new channels.
            thread.wait(claims.SECONDS / 10)

    def _salvage_if_first(self, number: int, standing: Standing, thread: Background) -> None:
        names = (f"salvage {standing.generation} {each}" for each in range(10_000))
        key = next(each for each in names if place_of(each).shard == number)
        claim, new = claims.Claim(self.append, key), self._shard(number, standing)
        claim.make()
        if holder(in_order(self.read([key])[0][key])) != claim.claimant:
            thread.wait(claims.SECONDS / 3)
            return
        with claim.renewed(), self._moving_if_dead(new):
            for generation in range(standing.salvaged, standing.generation):
                salvage(self.client, self._new(number, generation), new, lambda: thread.stopping)
        if not thread.stopping and self.directory.standing(number, within=0) == standing:
            self.directory.record(number, standing._replace(salvaged=standing.generation))


def recovering() -> Recovering:
    return Recovering(
        "A crash of the KubeMQ server has hidden some results. They are being recovered, which "
        "takes a few minutes at most."
    )
