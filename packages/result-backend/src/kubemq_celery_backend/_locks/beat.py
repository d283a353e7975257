"""``celery beat -S kubemq``: any number of beats, of which the one with the lock sends.

The sender runs an ordinary scheduler, and notes each run in the log. Now and then it writes all the
last-run times at once, so that a successor has little to read and the server drops none as old.
"""

import json
import logging
import math
import time
from datetime import datetime, timezone
from typing import Any

from celery.beat import PersistentScheduler, Scheduler, SchedulingError
from celery.utils.imports import load_extension_class_names, symbol_by_name
from celery.utils.time import maybe_make_aware
from kombu.exceptions import OperationalError

from kubemq_celery_common import ConfigurationError, ConnectionFailed, KubeMQError
from kubemq_celery_common.timings import timings

from .._format.entries import Entry, Kind
from .lock import Contender, Grant
from .store import Store, may_pass, store_of

logger = logging.getLogger(__package__)

#: Seconds between two writes of all the last-run times.
_REWRITE = 600.0
_ENTRY_FIELDS = ("task", "schedule", "args", "kwargs", "options")


class _Deposed(BaseException):
    """The lock has lapsed. Celery would log an ordinary exception, and count the tick as done."""


class _LastRuns:
    """When each entry last ran, or else when it was first seen, as a Unix time."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self.times: dict[str, float] = {}
        self._unsaved: dict[str, float] = {}
        self._rewrite_at = -math.inf

    def load(self) -> None:
        for entries, back_to in self._store.read_back(self._key):
            if whole := [e.timestamp for e in entries if e.kind is Kind.VALUE][-1:]:
                entries = [each for each in entries if each.timestamp >= whole[0] - timings.lock]
                if whole[0] > back_to:
                    break
        self.times, self._rewrite_at = dict(self._unsaved), -math.inf
        for entry in entries:
            for name, moment in json.loads(self._store.log.body_of(entry) or "{}").items():
                self.times[name] = max(moment, self.times.get(name, moment))

    def note(self, name: str, moment: float) -> None:
        self.times[name] = self._unsaved[name] = moment

    def save(self) -> None:
        if self._unsaved:
            self._store.write(Entry(self._key, Kind.LINE, json.dumps(self._unsaved).encode()))
            self._unsaved.clear()

    def rewrite_if_due(self, scheduler: Any) -> None:
        if time.monotonic() >= self._rewrite_at:
            kept = {k: self.times[k] for k in map(str, scheduler.schedule) if k in self.times}
            self._store.write(Entry(self._key, Kind.VALUE, json.dumps(kept).encode()))
            period = min(_REWRITE, self._store.settings.server_retention / 4)
            self.times, self._rewrite_at = kept, time.monotonic() + period


class _Sender(Scheduler):  # type: ignore[misc]
    """Goes in front of the wrapped scheduler's class, for as long as one grant lasts."""

    def __init__(self, *args: Any, grant: Grant, last_runs: _LastRuns, **kwargs: Any) -> None:
        self._grant, self._last_runs, self._is_sending = grant, last_runs, False
        self._set_up_began, self._set_up_ended = time.time(), math.inf
        super().__init__(*args, **kwargs)

    def populate_heap(self, *args: Any, **kwargs: Any) -> None:
        for entry in self.schedule.values():
            own = maybe_make_aware(entry.last_run_at).timestamp()
            stored = self._last_runs.times.get(str(entry.name))
            # A scheduler that knows of no run gives the time at which it set the entry up.
            if stored is None or own > self._set_up_ended or stored < own < self._set_up_began:
                if own != stored:
                    self._last_runs.note(str(entry.name), own)
            else:
                zone = entry.last_run_at.tzinfo or timezone.utc
                entry.last_run_at = datetime.fromtimestamp(stored, zone)
        super().populate_heap(*args, **kwargs)

    def apply_async(self, entry: Any, *args: Any, **kwargs: Any) -> Any:
        """Send a tick, sitting out a broker that is down. An entry that is wrong is skipped."""
        self._is_sending = True
        while self._grant.held:
            moment = maybe_make_aware(entry.default_now()).timestamp()
            try:
                result = super().apply_async(entry, *args, **kwargs)
            except SchedulingError as error:
                if not isinstance(error.__context__, OperationalError | ConnectionFailed):
                    self._done(entry, moment)
                    raise
                logger.warning("Could not send %r, and will try again: %s", entry.name, error)
                time.sleep(timings.pause)
            else:
                self._done(entry, moment)
                return result
        raise _Deposed

    def _done(self, entry: Any, moment: float) -> None:
        self._last_runs.note(str(entry.name), moment)
        self._is_sending = False
        self._do_sync()  # A successor goes by the wrapped scheduler's own records too.

    def sync(self) -> None:
        """The wrapped scheduler counts a tick before it is sent, and must not store that."""
        if self._grant.held and not self._is_sending:
            super().sync()


class KubeMQScheduler(Scheduler):  # type: ignore[misc]
    """Stands by until it has the lock, and then runs the wrapped scheduler."""

    def __init__(self, app: Any, *args: Any, lazy: bool = False, **kwargs: Any) -> None:
        super().__init__(app, *args, lazy=True, **kwargs)
        self._arguments, self._wrapped = (args, kwargs), _wrapped_class(app)
        self._name = str(app.conf.get("kubemq_beat_name") or app.main or "")
        store = store_of(app)
        self._contender = Contender(store, store.key("beat", self._name))
        self._last_runs = _LastRuns(store, store.key("last-runs", self._name))
        self._sender: _Sender | None = None
        self._is_ticking = False

    @property
    def info(self) -> str:
        return f"    . shared as -> {self._name!r}\n    . wraps -> {self._wrapped.__name__}"

    def tick(self) -> float:
        self._is_ticking = True
        try:
            self._last_runs.save()
            sender = self._sender or self._take_over()
            return self._send_due(sender) if sender else min(self._contender.pause, timings.beat)
        except _Deposed:
            logger.warning("beat: This one has lost the lock, and stands by.")
            self._step_down()
            return 0
        except KubeMQError as error:
            if not may_pass(error):
                raise
            logger.warning("beat: Waiting for KubeMQ: %s", error)
            return timings.pause
        finally:
            self._is_ticking = False

    def close(self) -> None:
        # Celery calls this from its signal handler, and again once that has ended the tick.
        if not self._is_ticking:
            try:
                self._last_runs.save()
            except KubeMQError as error:
                logger.error("beat: The next sender may repeat the last tick: %s", error)
            self._step_down()

    def _take_over(self) -> "_Sender | None":
        if not (grant := self._contender.look()):
            return None
        self._last_runs.load()
        cls = type(self._wrapped.__name__, (_Sender, self._wrapped), {})
        args, kwargs = self._arguments
        sender: _Sender = cls(self.app, *args, grant=grant, last_runs=self._last_runs, **kwargs)
        # A handler of `beat_init` adds its entries to this scheduler.
        added = {k: {f: getattr(e, f) for f in _ENTRY_FIELDS} for k, e in self.schedule.items()}
        sender.update_from_dict(added)
        sender._set_up_ended, self._sender = time.time(), sender
        logger.info("beat: This one sends from now on.")
        return sender

    def _send_due(self, sender: _Sender) -> float:
        if not sender._grant.held:
            raise _Deposed
        interval = sender.tick()
        self._last_runs.save()
        if sender.should_sync():
            sender._do_sync()
        if sender._grant.held:
            self._last_runs.rewrite_if_due(sender)
        return float(min(interval or 0, timings.lock / 2))

    def _step_down(self) -> None:
        sender, self._sender = self._sender, None
        try:
            if sender:
                sender.close()
        finally:
            self._contender.close()


def _wrapped_class(app: Any) -> type:
    aliases = dict(load_extension_class_names("celery.beat_schedulers"))
    name = app.conf.get("kubemq_beat_scheduler") or app.conf.beat_scheduler
    try:
        cls = symbol_by_name(name, aliases=aliases)
    except (AttributeError, ImportError, ValueError) as error:
        raise ConfigurationError(f"Cannot load the scheduler {name!r} to wrap: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Scheduler)):
        raise ConfigurationError(f"The scheduler to wrap, {name!r}, is not a celery.beat.Scheduler")
    # The log takes the place of the default scheduler's file.
    return Scheduler if cls is PersistentScheduler or issubclass(cls, KubeMQScheduler) else cls
